"""Paths and text files, as people type and save them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from turbo.errors import Error, ModelError

_LFS_POINTER = b"version https://git-lfs"

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def typed_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` and makes the path absolute. Symlinks stay: a hub snapshot's files lead into a folder of blobs."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111  (Path.expanduser raises for an unknown user)


def refuse_lfs_pointer(path: Path, start: bytes, error: type[Error] = ModelError) -> None:
    """Raises if a file that begins with `start` is only Git LFS's stand-in for it."""
    if start.startswith(_LFS_POINTER):
        raise error(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")


def unreadable(path: Path, cause: OSError, error: type[Error] = ModelError) -> Error:
    """The error for a file that could not be opened or read."""
    if not isinstance(cause, FileNotFoundError):
        return error(f"cannot read {path}: {cause.strerror or cause}")
    if path.is_symlink():
        return error(f"{path} is missing: it is a link to {path.readlink()}, which does not exist")
    return error(f"{path} is missing")


def read_bytes(path: Path, error: type[Error] = ModelError) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as cause:
        raise unreadable(path, cause, error) from None
    refuse_lfs_pointer(path, data, error)
    return data


def read_text(path: str | os.PathLike[str], error: type[Error] = ModelError) -> str:
    """Reads UTF-8, or the UTF-16 of Windows editors. Drops a byte order mark, and ends every line with "\\n"."""
    path = typed_path(path)
    data = read_bytes(path, error)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data[: cause.start].decode(encoding, "replace").count("\n") + 1
        raise error(f"{path}, line {line}: this is not {encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise error(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str], error: type[Error] = ModelError) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    path = typed_path(path)
    text = read_text(path, error)
    if not text.strip():
        raise error(f"{path} is empty")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as cause:
        place = f"{path}, line {cause.lineno}, column {cause.colno}"
        raise error(f"{place}: invalid JSON ({_usual_slip(text, cause.pos) or cause.msg})") from None
    except (RecursionError, ValueError) as cause:
        raise error(f"{path}: invalid JSON ({cause})") from None
    if not isinstance(value, dict):
        raise error(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def _usual_slip(text: str, position: int) -> str | None:
    before, rest = text[:position].rstrip(), text[position:]
    if before.endswith(",") and rest.startswith(("}", "]")):
        return "it allows no trailing comma"
    if before == "{" and rest.startswith(("%", "{", "#")):
        return "this is a Jinja template: save it in the model's folder as chat_template.jinja"
    if rest.startswith(("//", "/*", "#")):
        return "it allows no comments"
    if rest.startswith("```"):
        return "remove the code fence"
    return None
