"""Reads the files that hold tensors.

Values are copied out with pread. A mapping would count towards the process's memory, and would kill it if the file
shrank.
"""

import json
import math
import os
import pickle
import zipfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from turbo import _core
from turbo.convert.fields import Fields
from turbo.convert.projection import FLOATS
from turbo.convert.tensors import Checkpoint, Tensor
from turbo.convert.workers import Array, Workers
from turbo.errors import ModelError
from turbo.files import refuse_lfs_pointer, unreadable

SAFETENSORS_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
}
_LARGEST_HEADER = 100_000_000  # as the format has it
_CUT_SHORT = "perhaps its download was interrupted"


def shard_names(index: Path) -> list[str]:
    """The files that an index names. Nothing else in it is trusted."""
    weight_map = Fields.read(index).object("weight_map")
    names = sorted({weight_map.text(tensor) for tensor in weight_map.values})
    if not names:
        raise ModelError(f"{index}: weight_map is missing or empty")
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{index} names {name}, which is outside its folder")
    return names


def open_checkpoint(folder: Path, names: list[str], files: ExitStack, workers: Workers) -> Checkpoint:
    """Checks each file's header. The files stay open until `files` closes them."""
    tensors: dict[str, Tensor] = {}
    for name in names:
        path = folder / name
        try:
            file = _File(path, files.enter_context(path.open("rb", buffering=0)).fileno(), workers)
            refuse_lfs_pointer(path, os.pread(file.descriptor, 64, 0))
            found = _read_safetensors(file) if path.suffix == ".safetensors" else _read_pickle(file)
        except OSError as cause:
            raise unreadable(path, cause) from None
        if twice := tensors.keys() & found.keys():
            raise ModelError(f"{path} holds {min(twice)}, and so does another shard")
        tensors |= found
    return Checkpoint(folder, tensors)


@dataclass(frozen=True)
class _File:
    path: Path
    descriptor: int
    workers: Workers

    def tensor(self, name: str, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        read_part = partial(self._read, name, dtype, offset)
        return Tensor(dtype, shape, partial(read_part, 0, shape), read_part)

    def check_finite(self, name: str, values: Array) -> None:
        if values.dtype.name == "float8_e8m0fnu":
            values = values.astype(np.float32)
        if values.dtype.name in FLOATS and not _core.all_finite(values):
            raise ModelError(f"{name}: it holds a NaN or an infinity (in {self.path})")

    def _read(self, name: str, dtype: str, offset: int, first: int, shape: tuple[int, ...]) -> Array:
        array = self.workers.empty(shape, dtype)
        flat = array.reshape(-1)

        def read_part(part: slice) -> None:
            self._fill(flat[part].view(np.uint8).data, offset + (first + part.start) * flat.itemsize)
            self.check_finite(name, flat[part])

        self.workers.split(flat.size, flat.nbytes, read_part)
        return array

    def _fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            try:
                count = os.preadv(self.descriptor, [buffer], offset)
            except OSError as cause:
                raise unreadable(self.path, cause) from None
            if count == 0:
                raise ModelError(f"{self.path} was cut short while it was being read")
            buffer, offset = buffer[count:], offset + count


def _read_safetensors(file: _File) -> dict[str, Tensor]:
    size = os.fstat(file.descriptor).st_size
    lead = os.pread(file.descriptor, 9, 0)
    start = 8 + int.from_bytes(lead[:8], "little")
    if len(lead) == 9 and (start > _LARGEST_HEADER or lead[8:] != b"{"):
        raise ModelError(f"{file.path} is not a safetensors file: it starts with {lead!r}")
    if size < max(start, 9):
        raise ModelError(f"{file.path} is cut short, at {size:,} bytes, within its header: {_CUT_SHORT}")

    tensors, spans = {}, []
    try:
        header = json.loads(os.pread(file.descriptor, start - 8, 8))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            shape, (first, last) = tuple(entry["shape"]), entry["data_offsets"]
            if any(type(number) is not int or number < 0 for number in (*shape, first, last - first)):
                raise ValueError(f"{name} has the shape {list(shape)} and the offsets {first} to {last}")
            # A type that turbo has no use for keeps its stored name, and is refused if the model needs the tensor.
            dtype = SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])
            tensors[name] = file.tensor(name, dtype, shape, start + first)
            if entry["dtype"] in SAFETENSORS_DTYPES and last - first != tensors[name].bytes:
                raise ValueError(f"{name} is {list(shape)} {dtype}, but has {last - first} bytes")
            spans.append((first, last, name))
        end = 0
        for first, last, name in sorted(spans):
            if first < end:
                raise ValueError(f"{name} overlaps another tensor")
            end = last
    except (KeyError, TypeError, ValueError, RecursionError) as cause:
        raise ModelError(f"{file.path} has a damaged header: {cause}") from None
    if size < start + end:
        raise ModelError(f"{file.path} is cut short, at {size:,} of {start + end:,} bytes: {_CUT_SHORT}")
    return tensors


def _read_pickle(file: _File) -> dict[str, Tensor]:
    """torch says where each tensor lies. It loads them itself only if they cannot simply be copied from there."""
    plain = _is_plain_archive(file.path)
    located = _torch_load(file.path, map_location="meta") if plain else {}
    offsets = {name: _offset(value) for name, value in located.items()}
    if plain and None not in offsets.values():
        return {
            name: file.tensor(name, _dtype(value), tuple(value.shape), offsets[name]) for name, value in located.items()
        }

    def read(name: str, value: Any, first: int, shape: tuple[int, ...]) -> Array:
        import torch

        part = value.detach().reshape(-1)[first : first + math.prod(shape)]
        array: Array = part.clone().view(torch.uint8).numpy().view(_dtype(value))
        file.check_finite(name, array)
        return array.reshape(shape)

    def tensor(name: str, value: Any) -> Tensor:
        shape, read_part = tuple(value.shape), partial(read, name, value)
        return Tensor(_dtype(value), shape, partial(read_part, 0, shape), read_part)

    loaded = _torch_load(file.path, map_location="cpu", mmap=plain)
    return {name: tensor(name, value) for name, value in loaded.items()}


def _is_plain_archive(path: Path) -> bool:
    """Whether it is a zip file as torch.save has written them since 1.6, with nothing compressed."""
    try:
        with zipfile.ZipFile(path) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _offset(value: Any) -> Any:
    """Where a tensor's bytes start in its file. None if they are scattered, or if this torch does not say."""
    start = getattr(value.untyped_storage(), "_checkpoint_offset", None)
    return start + value.storage_offset() * value.itemsize if start is not None and value.is_contiguous() else None


def _dtype(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def _torch_load(path: Path, **options: Any) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"{path} is a PyTorch pickle, which needs torch: install turbo's `torch` extra, or `pip install torch`"
        ) from None
    try:
        state = torch.load(path, weights_only=True, **options)
    except pickle.UnpicklingError:
        raise ModelError(f"{path} is damaged, or holds more than tensors: turbo never runs a model's code") from None
    except Exception as cause:  # torch raises many kinds for a damaged file
        raise ModelError(f"{path} is damaged or cut short ({_CUT_SHORT}): {cause}") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise ModelError(f"{path} does not map names to tensors")
    return state
