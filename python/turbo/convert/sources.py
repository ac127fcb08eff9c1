"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from turbo.errors import ModelError
from turbo.files import typed_path

TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_TIMEOUT = 10  # seconds before the cache is tried instead
_LISTING = "the list of files"
_WEIGHTS = (".safetensors", ".bin")

_log = logging.getLogger(__name__)


class Source:
    """A folder on this machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.names = {path.name for path in folder.iterdir()}
            self.names |= {f"{TEMPLATES}/{path.name}" for path in folder.glob(f"{TEMPLATES}/*.jinja")}
        except OSError as cause:
            raise ModelError(f"cannot read the folder {folder}: {cause.strerror}") from None

    def fetch(self, name: str) -> Path:
        """Where the file is. Whoever opens it finds out if it is missing."""
        return self.folder / name

    def missing(self, what: str) -> ModelError:
        found = ", ".join(sorted(self.names)[:12]) + (", ..." if len(self.names) > 12 else "")
        return ModelError(f"{self.folder} has no {what}; it holds {found or 'nothing'}")


class HubSource(Source):
    """One commit of a repository, whose files come into the hub's cache as they are asked for."""

    def __init__(self, repository: str, revision: str | None, cache: Path | None) -> None:
        import huggingface_hub as hub

        self._repository, self._cache = repository, cache
        self._unreachable: ModelError | None = None
        try:
            with self._explaining(_LISTING):
                info = hub.model_info(repository, revision=revision, timeout=_HUB_TIMEOUT)
                names = [sibling.rfilename for sibling in info.siblings or []]
                names = names or hub.list_repo_files(repository, revision=revision)
        except ModelError as error:
            cached = None
            if not isinstance(error.__cause__, hub.errors.HFValidationError):
                cached = hub.try_to_load_from_cache(repository, "config.json", cache_dir=cache, revision=revision)
            if not isinstance(cached, str):
                raise
            _log.info("using the cached copy of %s: %s", repository, error)
            self._unreachable = error
            super().__init__(Path(cached).parent)
            return
        if "config.json" not in names:
            gguf = any(name.endswith(".gguf") for name in names)
            raise ModelError(f"{repository} has no config.json" + (": GGUF files are not supported" if gguf else ""))
        # Asking by the revision's name, not its commit, records the commit for a later start without the hub.
        self.folder = self._download("config.json", revision).parent
        self.names = {name for name in names if "/" not in name or Path(name).parent == Path(TEMPLATES)}

    def fetch(self, name: str) -> Path:
        if (self.folder / name).exists():
            return self.folder / name
        if self._unreachable:
            raise self.missing(name)
        if name.endswith(_WEIGHTS):
            from turbo.convert.resume import prefetch

            with self._explaining(name):
                prefetch(self._repository, name, self.folder)
        return self._download(name, revision=self.folder.name)

    def missing(self, what: str) -> ModelError:
        if self._unreachable:
            return ModelError(f"the cached copy of {self._repository} has no {what}: {self._unreachable}")
        return ModelError(f"{self._repository} has no {what}")

    def _download(self, name: str, revision: str | None) -> Path:
        import huggingface_hub as hub

        with self._explaining(name):
            return Path(hub.hf_hub_download(self._repository, name, revision=revision, cache_dir=self._cache))

    @contextmanager
    def _explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # each release of the hub's client lets another HTTP library's errors through
            raise ModelError(self._explain(cause, what)) from cause

    def _explain(self, cause: Exception, what: str) -> str:
        from huggingface_hub import constants, errors

        repository, cache = self._repository, self._cache or constants.HF_HUB_CACHE
        detail = " ".join(str(cause).split()) or type(cause).__name__
        log_in = "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(cause, errors.GatedRepoError):
            return f"{repository} is gated: ask for access at {constants.ENDPOINT}/{repository}, then {log_in}"
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{repository} is neither a folder nor a model on the hub; if it is a private one, {log_in}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{repository} has no such revision: {detail}"
        if isinstance(cause, errors.EntryNotFoundError) and not isinstance(cause, errors.LocalEntryNotFoundError):
            return f"{what} is missing from {repository}"
        code = getattr(cause, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in detail:
            return (
                f"the disk is full: no space is left in {cache} for {what} of {repository}; "
                "free some, or name another folder with download_dir or HF_HOME, and run again to resume"
            )
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EFBIG):
            return f"cannot write {what} of {repository} to {cache}: {detail}"
        if what == _LISTING:
            return f"{repository} is not a folder, and the hub at {constants.ENDPOINT} cannot be reached ({detail})"
        return (
            f"the download of {what} of {repository} from {constants.ENDPOINT} failed ({detail}); "
            "check the connection, and run again to resume"
        )


def find_source(
    model: str | os.PathLike[str], revision: str | None, download_dir: str | os.PathLike[str] | None
) -> Source:
    """A folder wins over a hub id of the same spelling."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model) or "\0" in os.fspath(model):
        raise ModelError(f"the model must be a hub id or a folder, but is {model!r}")
    path = typed_path(model)
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a folder that cannot be entered)
        hint = "GGUF files are not supported" if path.suffix == ".gguf" else f"name its folder, {path.parent}"
        raise ModelError(f"{path} is a file, but a model is a folder: {hint}")
    if isinstance(model, str) and not os.path.lexists(path) and _HUB_ID.fullmatch(model.rstrip("/")):
        return HubSource(model.rstrip("/"), revision, None if download_dir is None else typed_path(download_dir))
    return Source(path)
