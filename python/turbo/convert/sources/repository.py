"""What all hubs have in common: files come as they are asked for, and the cache serves when the hub does not."""

import errno
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from turbo.convert.sources.folder import TEMPLATES, Source
from turbo.errors import ModelError

CONFIG = "config.json"
LISTING = "the list of files"

_log = logging.getLogger(__name__)


class Repository(Source, ABC):
    """One revision of a model on a hub."""

    _CACHE_VARIABLE: str  # moves the cache
    _ELSEWHERE: str  # advice for those who cannot reach the hub

    def __init__(self, name: str, revision: str | None, cache: Path, endpoint: str) -> None:
        self._name, self._revision, self._cache, self._endpoint = name, revision, cache, endpoint
        self._unreachable: ModelError | None = None
        try:
            with self._explaining(LISTING):
                paths = self._list()
        except ModelError as error:
            if not (config := self._cached_config()):
                raise
            _log.info("using the cached copy of %s: %s", name, error)
            self._unreachable = error
            super().__init__(config.parent)
            return
        if CONFIG not in paths:
            gguf = any(path.endswith(".gguf") for path in paths)
            raise ModelError(f"{name} has no {CONFIG}" + (": GGUF files are not supported" if gguf else ""))
        with self._explaining(CONFIG):
            self.folder = self._download_config().parent
        self.names = {path for path in paths if "/" not in path or Path(path).parent == Path(TEMPLATES)}

    def fetch(self, name: str) -> Path:
        if self.holds(name):
            return self.folder / name
        if self._unreachable:
            raise self.missing(name)
        with self._explaining(name):
            return self._download(name)

    def missing(self, what: str) -> ModelError:
        if self._unreachable:
            return ModelError(f"the cached copy of {self._name} has no {what}: {self._unreachable}")
        return ModelError(f"{self._name} has no {what}")

    @abstractmethod
    def _list(self) -> Collection[str]:
        """The paths of the revision's files."""

    @abstractmethod
    def _cached_config(self) -> Path | None:
        """Asks nothing of the hub."""

    @abstractmethod
    def _download_config(self) -> Path:
        """The first download, which settles the folder."""

    @abstractmethod
    def _download(self, name: str) -> Path: ...

    @abstractmethod
    def _refusal(self, cause: Exception, what: str, detail: str) -> str | None:
        """What to say, if the hub answered and said no."""

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # each release of a hub's client lets another HTTP library's errors through
            detail = " ".join(str(cause).split()) or type(cause).__name__
            raise ModelError(self._refusal(cause, what, detail) or self._failure(cause, what, detail)) from cause

    def _failure(self, cause: Exception, what: str, detail: str) -> str:
        name, code = self._name, getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in detail:
            return (
                f"the disk is full: no space is left in {self._cache} for {what} of {name}; free some, "
                f"or name another folder with download_dir or {self._CACHE_VARIABLE}, and run again to resume"
            )
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EFBIG):
            return f"cannot write {what} of {name} to {self._cache}: {detail}"
        if what == LISTING:
            problem = f"the hub at {self._endpoint} cannot be reached ({detail})"
            return f"{name} is not a folder, and {problem}; {self._ELSEWHERE}"
        return (
            f"the download of {what} of {name} from {self._endpoint} failed ({detail}); "
            "check the connection, and run again to resume"
        )
