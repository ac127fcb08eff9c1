"""Where a model's files come from: a folder, the Hugging Face hub or a mirror of it, or ModelScope."""

import os
import re

from turbo.convert.sources.folder import TEMPLATES, Source
from turbo.errors import ModelError
from turbo.files import typed_path

__all__ = ["TEMPLATES", "Source", "find_source"]

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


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
    if not isinstance(model, str) or os.path.lexists(path) or not _HUB_ID.fullmatch(model.rstrip("/")):
        return Source(path)

    # The hubs' clients are slow to import, and ModelScope's is an extra.
    name, cache = model.rstrip("/"), None if download_dir is None else typed_path(download_dir)
    if os.environ.get("LMDEPLOY_USE_MODELSCOPE", "").strip().lower() not in ("1", "on", "true", "yes"):
        from turbo.convert.sources.huggingface import HuggingFaceRepository

        return HuggingFaceRepository(name, revision, cache)
    try:
        from turbo.convert.sources.modelscope import ModelScopeRepository
    except ImportError as cause:
        raise ModelError(
            f"LMDEPLOY_USE_MODELSCOPE is set, but ModelScope's client cannot be imported ({cause}): "
            "install turbo's modelscope extra, or run `pip install modelscope-hub`"
        ) from None
    return ModelScopeRepository(name, revision, cache)
