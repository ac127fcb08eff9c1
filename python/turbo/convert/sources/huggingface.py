"""A repository on the Hugging Face hub, or on the mirror that HF_ENDPOINT names."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from turbo.convert.sources.repository import CONFIG, Repository
from turbo.convert.sources.resume import prefetch

_TIMEOUT = 10  # seconds before the cache is tried instead


class HuggingFaceRepository(Repository):
    """All its files are of one commit, which names their folder."""

    _CACHE_VARIABLE = "HF_HOME"
    _ELSEWHERE = "HF_ENDPOINT can name a mirror, and LMDEPLOY_USE_MODELSCOPE=True uses ModelScope"

    def __init__(self, name: str, revision: str | None, cache: Path | None) -> None:
        super().__init__(name, revision, cache or Path(constants.HF_HUB_CACHE), constants.ENDPOINT)

    def _list(self) -> list[str]:
        info = hub.model_info(self._name, revision=self._revision, timeout=_TIMEOUT)
        paths = [sibling.rfilename for sibling in info.siblings or []]
        return paths or hub.list_repo_files(self._name, revision=self._revision)

    def _cached_config(self) -> Path | None:
        try:
            cached = hub.try_to_load_from_cache(self._name, CONFIG, cache_dir=self._cache, revision=self._revision)
        except errors.HFValidationError:
            return None
        return Path(cached) if isinstance(cached, str) else None

    def _download_config(self) -> Path:
        # Asking by the revision's name, not its commit, records the commit for a later start without the hub.
        return Path(hub.hf_hub_download(self._name, CONFIG, revision=self._revision, cache_dir=self._cache))

    def _download(self, name: str) -> Path:
        # A large tokenizer too, since the client would take it from Xet's servers, which no mirror stands in for.
        prefetch(self._name, name, self.folder)
        return Path(hub.hf_hub_download(self._name, name, revision=self.folder.name, cache_dir=self._cache))

    def _refusal(self, cause: Exception, what: str, detail: str) -> str | None:
        name, log_in = self._name, "log in with `hf auth login` or set HF_TOKEN"
        if isinstance(cause, errors.GatedRepoError):
            return f"{name} is gated: ask for access at {self._endpoint}/{name}, then {log_in}"
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{name} is neither a folder nor a model on the hub; if it is a private one, {log_in}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{name} has no such revision: {detail}"
        if isinstance(cause, errors.EntryNotFoundError) and not isinstance(cause, errors.LocalEntryNotFoundError):
            return f"{what} is missing from {name}"
        return None
