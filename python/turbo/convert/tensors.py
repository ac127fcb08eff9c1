"""Tensors whose type and shape are known, and whose values are read on demand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from turbo.convert.projection import Projection
from turbo.convert.spec import ModelSpec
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
    """The tensors of a folder, or of a part of its model. It remembers which have been asked for."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor], nesting: tuple[str, str] = ("", "")) -> None:
        self.folder = folder
        self._nesting = nesting  # how a name that is asked for begins, and what the files have in its place
        self._tensors = tensors
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def __contains__(self, name: str) -> bool:
        return self._stored(name) in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise self.error(name, "this tensor is missing")
        self._used.add(self._stored(name))
        return self._tensors[self._stored(name)]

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

    def nested(self, plain: str, stored: str) -> "Checkpoint":
        """Looks for the names that begin as `plain` under `stored`, if the files have any there."""
        found = any(name.startswith(stored) for name in self._tensors)
        return Checkpoint(self.folder, self._tensors, (plain, stored)) if found else self

    def without(self, modules: tuple[str, ...]) -> "Checkpoint":
        prefixes = tuple(map(self._stored, modules))
        kept = {name: tensor for name, tensor in self._tensors.items() if not name.startswith(prefixes)}
        return Checkpoint(self.folder, kept, self._nesting)

    def split(self, modules: tuple[str, ...], roots: tuple[str, ...]) -> tuple["Checkpoint", "Checkpoint"]:
        """The tensors of `modules`, under the first of `roots` that has any, and those that are under none."""
        part = Checkpoint(self.folder, {})
        for root in roots:
            prefixes = tuple(root + module for module in modules)
            own = {name: tensor for name, tensor in self._tensors.items() if name.startswith(prefixes)}
            part = part or Checkpoint(self.folder, own, ("", root))
        return part, self.without(tuple(root + module for root in roots for module in modules))

    def refuse_unused(self, description: str, needless: tuple[str, ...] = ()) -> None:
        """Raises for a tensor that has not been asked for, unless its name ends as one of `needless`."""
        if unused := sorted(name for name in self._tensors.keys() - self._used if not name.endswith(needless)):
            others = f", nor for {len(unused) - 1} more" if len(unused) > 1 else ""
            raise self._error(unused[0], f"the model in {description} has no place for this tensor{others}")

    def error(self, name: str, problem: str) -> ModelError:
        return self._error(self._stored(name), problem)

    def _error(self, stored_name: str, problem: str) -> ModelError:
        return ModelError(f"{stored_name}: {problem} (in {self.folder})")

    def _stored(self, name: str) -> str:
        return renamed(name, *self._nesting)


def renamed(name: str, old_prefix: str, new_prefix: str) -> str:
    return new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name
