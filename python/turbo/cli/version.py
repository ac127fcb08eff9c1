"""The installed version."""

import importlib.metadata


def version() -> str:
    try:
        return importlib.metadata.version("turbo-infer")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
