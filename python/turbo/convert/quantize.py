"""Quantises a dense model as it is read, without calibration."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from turbo import _core
from turbo.convert.projection import GROUPS, Projection, Slot
from turbo.convert.spec import ModelSpec
from turbo.convert.tensors import Tensor, Weights
from turbo.convert.workers import Array, Workers
from turbo.errors import ModelError

MODES = ("int8", "int4")

_INT8 = Projection("float16", bits=8, group=64)
_INT4 = Projection("float16", bits=4, group=32)


def quantized_spec(spec: ModelSpec, mode: str) -> ModelSpec:
    def choose(slot: Slot) -> Projection:
        # Errors in the embedding and the head cost the most.
        wanted = _INT8 if mode == "int8" or slot.name in ("embedding", "head") else _INT4
        group = math.gcd(wanted.group, slot.columns)
        if slot.projection.bits or slot.stays_dense or group not in GROUPS:
            return slot.projection
        return replace(wanted, group=group, bias=slot.projection.bias)

    return spec.with_projections({slot.name: choose(slot) for slot in spec.slots()})


def quantized_weights(weights: Weights, mode: str, workers: Workers) -> Weights:
    spec = quantized_spec(weights.spec, mode)
    tensors: dict[str, Tensor] = {}
    for before, slot in zip(weights.spec.slots(), spec.slots(), strict=True):
        if slot.projection != before.projection:
            tensors |= _PendingMatrix(slot, weights.tensors[f"{slot.name}.weight"], workers).tensors()
    return Weights(spec, tensors | {name: tensor for name, tensor in weights.tensors.items() if name not in tensors})


def drafting_spec(spec: ModelSpec) -> ModelSpec:
    """Gives drafts a 4-bit copy of a dense head: reading it is most of their cost, and they may be wrong."""
    head, group = spec.head or spec.embedding, next((group for group in GROUPS if spec.hidden % group == 0), None)
    if not spec.mtp or not group or head.bits or head.bias:
        return spec
    return replace(spec, mtp=replace(spec.mtp, head=replace(_INT4, group=group, zeros=True)))


def drafting_weights(weights: Weights, workers: Workers) -> Weights:
    spec = drafting_spec(weights.spec)
    if not spec.mtp or not spec.mtp.head:
        return weights
    *_, slot = spec.mtp.slots(spec.hidden, spec.vocabulary)
    dense = weights.tensors["head.weight" if spec.head else "embedding.weight"]
    return Weights(spec, weights.tensors | _PendingMatrix(slot, dense, workers).tensors())


def _emphasis(dense: Array) -> Array:
    """How much each column's error counts. With no data to say, a column of small weights hints at a large input."""
    sample = dense[:: max(len(dense) // 128, 1)].astype(np.float64)
    squares = np.square(sample).mean(axis=0, keepdims=True)
    emphasis: Array = 1 / (squares / (squares.mean() or 1) + 0.02)
    return emphasis.astype(np.float32)


class _PendingMatrix:
    """Quantises when one part is asked for, and keeps the others until they are."""

    def __init__(self, slot: Slot, dense: Tensor, workers: Workers) -> None:
        self._slot, self._dense, self._workers = slot, dense, workers
        self._unread: dict[str, Array] = {}

    def tensors(self) -> dict[str, Tensor]:
        return {
            f"{self._slot.name}.{part}": Tensor(dtype, shape, partial(self._read, part))
            for part, (shape, dtype) in self._slot.parts().items()
        }

    def _read(self, part: str) -> Array:
        if part not in self._unread:
            self._unread = self._quantize()
        return self._unread.pop(part)

    def _quantize(self) -> dict[str, Array]:
        dense, layout = self._dense.read(), self._slot.projection.core_format()
        parts = {part: self._workers.empty(shape, dtype) for part, (shape, dtype) in self._slot.parts().items()}
        emphasis = _emphasis(dense) if self._slot.projection.bits == 4 else None

        def quantize(rows: slice) -> None:
            _core.quantize(dense[rows], layout, emphasis=emphasis, **{name: part[rows] for name, part in parts.items()})

        try:
            self._workers.split(len(dense), dense.nbytes, quantize)
        except ModelError as error:
            raise ModelError(f"{self._slot.name} cannot be quantised: {error}") from None
        return parts
