"""Tensors whose type and shape are known, and whose values are read on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from turbo.convert.spec import ModelSpec, Projection
from turbo.convert.workers import Array
from turbo.errors import ModelError


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]  # C-contiguous
    # Of a tensor in a file: reads only enough for a shape, from some element on.
    read_part: Callable[[int, tuple[int, ...]], Array] | None = None

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.dtype.name, array.shape, lambda: array)

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def then(self, convert: Callable[[Array], Array], shape: tuple[int, ...], dtype: str | None = None) -> "Tensor":
        return Tensor(dtype or self.dtype, shape, lambda: convert(self.read()))

    def rows(self, first: int, count: int) -> "Tensor":
        """Some rows of a tensor in a file, counted through all its axes but the last. No others are read."""
        assert self.read_part
        shape = (count, self.shape[-1])
        return Tensor(self.dtype, shape, partial(self.read_part, first * self.shape[-1], shape))

    def take(self, indices: Array, axis: int) -> "Tensor":
        shape = (*self.shape[:axis], len(indices), *self.shape[axis + 1 :])
        return self.then(lambda array: array.take(indices, axis), shape)


@dataclass(frozen=True)
class Matrix:
    """A matrix in the engine format."""

    projection: Projection
    parts: dict[str, Tensor]  # weight, and perhaps scales, zeros and bias
    column_order: Array | None = None


@dataclass(frozen=True)
class Weights:
    """A model in the engine format."""

    spec: ModelSpec
    tensors: dict[str, Tensor]

    def read(self, name: str) -> Array:
        return self.tensors[name].read()


class Checkpoint:
    """The tensors of a folder, under their stored names. It remembers which have been asked for."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor], prefix: str = "model.") -> None:
        self.folder = folder
        self._prefix = prefix  # what the files have in place of "model."
        self._tensors = tensors
        self._used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise self.error(name, "this tensor is missing")
        self._used.add(name)
        return self._tensors[name]

    def expect(self, name: str, shape: tuple[int, ...], dtypes: Sequence[str]) -> Tensor:
        tensor = self[name]
        if tensor.shape != shape or tensor.dtype not in dtypes:
            wanted = tensor.dtype if tensor.dtype in dtypes else " or ".join(dtypes)
            raise self.error(name, f"expected {list(shape)} {wanted}, found {list(tensor.shape)} {tensor.dtype}")
        return tensor

    def fp8_codes(self, name: str) -> Tensor:
        """A tensor of e4m3 numbers, as bytes. The kernels would read a NaN as 480."""

        def check(values: Array) -> Array:
            codes = values.view(np.uint8)
            if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
                raise self.error(name, "it holds a NaN")
            return codes

        return self[name].then(check, self[name].shape, "uint8")

    def text_model(self, prefix: str, left_out: tuple[str, ...]) -> "Checkpoint":
        """Without the names that begin as `left_out`, and with "model." in place of `prefix`."""
        kept = {name: tensor for name, tensor in self._tensors.items() if not name.startswith(left_out)}
        if not all(name.startswith(prefix) for name in kept if name.startswith("model.")):
            return Checkpoint(self.folder, kept)
        return Checkpoint(self.folder, {renamed(name, prefix, "model."): kept[name] for name in kept}, prefix)

    def unused(self) -> list[str]:
        return sorted(self._tensors.keys() - self._used)

    def error(self, name: str, problem: str) -> ModelError:
        return ModelError(f"{renamed(name, 'model.', self._prefix)}: {problem} (in {self.folder})")


def renamed(name: str, old_prefix: str, new_prefix: str) -> str:
    return new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name
