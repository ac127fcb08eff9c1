"""Writes the engine format. The folder appears whole or not at all, and replaces nothing but an earlier output."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from turbo.convert.converted import MANIFEST, ConvertedModel, file_of
from turbo.convert.fields import Fields
from turbo.convert.storage import SAFETENSORS_DTYPES
from turbo.convert.tensors import Tensor, Weights
from turbo.errors import Error, ModelError
from turbo.files import read_bytes


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Gives an empty folder that becomes `out` on success. Its parent is scratch space, on the same file system."""
    out = Path(os.path.realpath(out))  # a link to a folder goes on pointing at it
    try:
        _check_replaceable(out)
        with _parents_of(out), _scratch(out) as scratch:
            (scratch / "new").mkdir()
            yield scratch / "new"
            _check_replaceable(out)  # a conversion takes minutes, and a file may have been added since
            try:
                with suppress(FileNotFoundError):
                    out.rename(scratch / "old")
                (scratch / "new").rename(out)
            finally:
                if not out.exists() and (scratch / "old").exists():
                    (scratch / "old").rename(out)
    except OSError as cause:
        full = "the disk is full: " if cause.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise Error(f"{full}cannot write {out}: {cause.strerror or cause}") from None


def write_model(folder: Path, weights: Weights, source_format: str, companions: dict[str, Path]) -> None:
    needed, free = sum(tensor.bytes for tensor in weights.tensors.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise OSError(errno.ENOSPC, f"it needs {needed / 2**20:,.0f} MiB of space, and {free / 2**20:,.0f} MiB is free")
    for name, path in companions.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(read_bytes(path))
    files: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights.tensors.items():
        files.setdefault(file_of(name), {})[name] = tensor
    with tqdm(desc="Converting", total=needed, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        for name, tensors in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            _write_safetensors(folder / name, tensors, bar.update)
    model = ConvertedModel(weights.spec, source_format, [*companions, *files])
    (folder / MANIFEST).write_text(json.dumps(model.manifest(), indent=1) + "\n", encoding="utf-8")
    for name in (*model.files, MANIFEST):
        with (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _write_safetensors(path: Path, tensors: dict[str, Tensor], wrote: Callable[[int], object]) -> None:
    """A tensor at a time, which the safetensors package cannot do."""
    codes = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}
    offsets, size = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].item_bytes):  # the widest first, so all are aligned
        offsets[name] = (size, size := size + tensors[name].bytes)
    entries = {
        name: {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets[name]}
        for name, tensor in tensors.items()
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors.items():
            file.seek(8 + len(header) + offsets[name][0])
            wrote(file.write(tensor.read().view("uint8").data))


def _check_replaceable(out: Path) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise Error(f"{out} exists and is not a folder")
    if out.is_mount() or out == Path.cwd():
        raise Error(f"{out} is {'a mount point' if out.is_mount() else 'the current folder'}: name a new one inside it")
    try:
        own = {out / name for name in (MANIFEST, *ConvertedModel.read(Fields.read(out / MANIFEST)).files)}
    except ModelError:
        own = set()
    own_folders = {path.parent for path in own}
    for path in out.rglob("*"):
        if path not in (own_folders if path.is_dir() else own):
            name = path.relative_to(out)
            raise Error(f"{out} exists and holds {name}, which turbo did not write: name a new or empty folder")


@contextmanager
def _parents_of(out: Path) -> Iterator[None]:
    """Makes the missing ones, and takes them away again if they stay empty."""
    missing = [parent for parent in out.parents if not parent.exists()]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for parent in missing:
            with suppress(OSError):
                parent.rmdir()


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """Its name is fixed, so the next run clears what a killed one left. A lock tells a live run from a dead one."""
    scratch = out.with_name(f".{out.name}.turbo-partial")
    scratch.mkdir(exist_ok=True)
    with ExitStack() as cleanup:
        lock = os.open(scratch, os.O_RDONLY | os.O_NOFOLLOW)
        cleanup.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another conversion is writing {out}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        for leftover in scratch.iterdir():
            shutil.rmtree(leftover)
        yield scratch
