"""A repository on ModelScope."""

import os
from contextlib import suppress
from pathlib import Path

from modelscope_hub import FileInfo, HubApi, HubConfig, errors

from turbo.convert.sources.repository import CONFIG, LISTING, Repository

_RECEIPTS = ".turbo-verified"


class ModelScopeRepository(Repository):
    """Its folder is named for a branch, which may move, so a cached file counts only if it has the listed checksum.

    The client would hash all the weights at each start to learn that. A receipt for each file spares it.
    """

    _CACHE_VARIABLE = "MODELSCOPE_CACHE"
    _ELSEWHERE = "MODELSCOPE_ENDPOINT can name another"

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        # Unless it is told its region, the client asks the hub for the address of a cloud's metadata service, and
        # calls it. Loading a model must not reach into the host's own network.
        if not os.environ.get("MODELSCOPE_DOWNLOAD_INTRA_CLOUD_REGION", "").strip():
            os.environ["MODELSCOPE_DOWNLOAD_INTRA_CLOUD"] = "false"
        config = HubConfig(cache_dir=cache) if cache else HubConfig()
        self._api = HubApi(config)
        self._files: dict[str, FileInfo] = {}
        super().__init__(name, revision, config.cache_dir, str(config.endpoint))

    def holds(self, name: str) -> bool:
        if self._unreachable:
            return super().holds(name)
        try:
            return (self.folder / _RECEIPTS / name).read_bytes() == self._receipt(name)
        except (KeyError, OSError):
            return False

    def _receipt(self, name: str) -> bytes:
        listed, status = self._files[name], (self.folder / name).stat()
        return f"{listed.sha256} {listed.size} {status.st_size} {status.st_mtime_ns}".encode()

    def _list(self) -> list[str]:
        files = self._api.list_repo_files(self._name, "model", revision=self._revision)
        self._files = {file.path: file for file in files if not file.is_dir}
        return list(self._files)

    def _cached_config(self) -> Path | None:
        revision = self._revision or "master"  # or the client would take any that it has
        try:
            return self._api.download_file(self._name, "model", CONFIG, revision=revision, local_files_only=True)
        except (errors.HubError, OSError):
            return None

    def _download_config(self) -> Path:
        return self._verified(CONFIG)

    def _download(self, name: str) -> Path:
        path, receipt = self._verified(name), self.folder / _RECEIPTS / name
        with suppress(OSError):  # a cache may be read-only
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_bytes(self._receipt(name))
        return path

    def _verified(self, name: str) -> Path:
        if not (listed := self._files.get(name)):
            raise errors.NotExistError(name)
        return self._api.download_file(
            self._name,
            "model",
            name,
            revision=self._revision,
            expected_sha256=listed.sha256,
            file_size=listed.size or None,
        )

    def _refusal(self, cause: Exception, what: str, detail: str) -> str | None:
        name, log_in = self._name, "log in with `modelscope login` or set MODELSCOPE_API_TOKEN"
        if isinstance(cause, errors.AuthenticationError | errors.PermissionDeniedError):
            return f"{name} is private or gated: ask for access at {self._endpoint}/models/{name}, then {log_in}"
        if isinstance(cause, errors.NotExistError | errors.InvalidParameter) and what == LISTING:
            revision = f" with the revision {self._revision}" if self._revision else ""
            return f"{name} is neither a folder nor a model on ModelScope{revision}; if it is a private one, {log_in}"
        if isinstance(cause, errors.NotExistError):
            return f"{what} is missing from {name}"
        return None
