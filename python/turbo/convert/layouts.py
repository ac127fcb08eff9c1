"""Reads one matrix of a checkpoint, however it is stored, as the engine format has it.

Three layouts pack n integers into an int32 word, which is eight of 4 bits or four of 8:

    layout              weight                scales           zeros
    AWQ                 [columns, rows / n]   [groups, rows]   [groups, rows / n], both with interleaved rows
    GPTQ                [columns / n, rows]   [groups, rows]   [groups, rows / n]
    compressed-tensors  [rows, columns / n]   [rows, groups]   [rows / n, groups]

The rest keep the weight as [rows, columns] of FP8 or int8, with a scale for each block, group or row, or one for all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from turbo import _core
from turbo.convert.projection import FLOATS, Projection
from turbo.convert.schemes import Scheme, engine_group
from turbo.convert.tensors import Checkpoint, Matrix, Tensor
from turbo.convert.workers import Array, Workers

_WORDS = ("int32",)
_FP8 = "float8_e4m3fn"
_POWERS_OF_TWO = "float8_e8m0fnu"
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where each of a word's eight rows lies
_TILE_ROWS = 128  # threads share out whole tiles of the transpositions


@dataclass(frozen=True)
class MatrixReader:
    checkpoint: Checkpoint
    scheme: Scheme | None
    workers: Workers

    def is_quantized(self, module: str) -> bool:
        marks = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
        return any(f"{module}.{mark}" in self.checkpoint for mark in marks)

    def read(self, module: str, rows: int, columns: int, bias: bool) -> Matrix:
        matrix = self._unbiased(module, rows, columns)
        if not bias and f"{module}.bias" not in self.checkpoint:
            return matrix
        tensor = self.checkpoint.expect(f"{module}.bias", (rows,), FLOATS)
        if bias:
            return replace(
                matrix, projection=replace(matrix.projection, bias=True), parts=matrix.parts | {"bias": tensor}
            )
        if tensor.read().any():  # AutoGPTQ gives every matrix a bias of zeros
            raise self.checkpoint.error(f"{module}.bias", "config.json describes a model without this bias")
        return matrix

    def _unbiased(self, module: str, rows: int, columns: int) -> Matrix:
        if not self.is_quantized(module):
            weight = self.checkpoint.expect(f"{module}.weight", (rows, columns), FLOATS)
            return Matrix(Projection(weight.dtype), {"weight": weight})
        if self.scheme is None:
            raise self.checkpoint.error(module, "it is quantised, but config.json has no quantization_config")
        if self.scheme.method in ("awq", "gptq"):
            return self._awq_or_gptq(self.scheme, module, rows, columns)
        if f"{module}.weight_packed" in self.checkpoint:
            return self._compressed_tensors(self.scheme, module, rows, columns)
        return self._bytes(self.scheme, module, rows, columns)

    def _awq_or_gptq(self, scheme: Scheme, module: str, rows: int, columns: int) -> Matrix:
        expect, awq = self.checkpoint.expect, scheme.method == "awq"
        bits = 4 if awq else self._stored_bits(scheme, f"{module}.qweight", 0, columns)
        each = 32 // bits
        if rows % each:
            raise self.checkpoint.error(module, f"its {rows} rows cannot be packed {each} to a word")
        if awq:
            words = expect(f"{module}.qweight", (columns, rows // each), _WORDS)
            words = words.then(self._unpack_awq, (rows, columns // each))
        else:
            words = self._transposed(expect(f"{module}.qweight", (columns // each, rows), _WORDS))
        group = self._stored_span(scheme.group, f"{module}.scales", 0, columns)
        groups = -(-columns // group)
        scales = self._transposed(expect(f"{module}.scales", (groups, rows), FLOATS))
        packed = expect(f"{module}.qzeros", (groups, rows // each), _WORDS)
        middle = (1 << bits - 1) - scheme.zero_offset
        if scheme.symmetric and (packed.read().view(np.uint8) == (middle * 0x11 if bits == 4 else middle)).all():
            zeros = None
        else:
            zeros = _unpacked(self._transposed(packed), rows, _AWQ_NIBBLES if awq else range(each), scheme.zero_offset)
        return self._assemble(module, _as_bytes(words), columns, scales, zeros, group, f"{module}.g_idx")

    def _compressed_tensors(self, scheme: Scheme, module: str, rows: int, columns: int) -> Matrix:
        expect = self.checkpoint.expect
        bits = self._stored_bits(scheme, f"{module}.weight_packed", 1, columns)
        each = 32 // bits
        words = expect(f"{module}.weight_packed", (rows, columns // each), _WORDS)
        group = self._stored_span(scheme.group, f"{module}.weight_scale", 1, columns)
        groups = -(-columns // group)
        scales = expect(f"{module}.weight_scale", (rows, groups), FLOATS)
        name = f"{module}.weight_zero_point"
        if scheme.symmetric and name not in self.checkpoint:
            zeros = None
        elif self.checkpoint[name].dtype == "int8":  # as early releases wrote them
            zeros = _unsigned(expect(name, (rows, groups), ["int8"]), bits)
        else:
            zeros = _unpacked(expect(name, (-(-rows // each), groups), _WORDS), rows, range(each), 0)
        return self._assemble(module, _as_bytes(words), columns, scales, zeros, group, f"{module}.weight_g_idx")

    def _bytes(self, scheme: Scheme, module: str, rows: int, columns: int) -> Matrix:
        checkpoint = self.checkpoint
        stored = checkpoint.expect(f"{module}.weight", (rows, columns), (_FP8, "int8"))
        fp8 = stored.dtype == _FP8
        weight = checkpoint.fp8_codes(f"{module}.weight") if fp8 else _unsigned(stored, 8)
        # Whatever its name says, a weight_scale_inv multiplies too.
        name = f"{module}.weight_scale_inv" if f"{module}.weight_scale_inv" in checkpoint else f"{module}.weight_scale"
        shape = checkpoint[name].shape
        if len(shape) == 2:
            height = self._stored_span(scheme.block_rows, name, 0, rows)
            group = self._stored_span(scheme.group, name, 1, columns)
            shape = (-(-rows // height), -(-columns // group))
        else:
            height, group = rows if math.prod(shape) == 1 else 1, columns
            shape = shape if height == rows else (rows,)

        def for_each_row(tensor: Tensor) -> Tensor:
            table = (-(-rows // height), -(-columns // group))
            return tensor.then(lambda array: array.reshape(table), table).take(np.arange(rows) // height, 0)

        scales = checkpoint.expect(name, shape, (*FLOATS, _POWERS_OF_TWO))
        if scales.dtype == _POWERS_OF_TWO:
            scales = scales.then(lambda array: array.astype(np.float32), shape, "float32")
        zeros = None
        if not fp8 and (not scheme.symmetric or f"{module}.weight_zero_point" in checkpoint):
            zeros = for_each_row(_unsigned(checkpoint.expect(f"{module}.weight_zero_point", shape, ["int8"]), 8))
        matrix = self._assemble(module, weight, columns, for_each_row(scales), zeros, group, f"{module}.weight_g_idx")
        return replace(matrix, projection=replace(matrix.projection, fp8=fp8))

    def _stored_bits(self, scheme: Scheme, words: str, axis: int, columns: int) -> int:
        """The config's, unless the words show the other."""
        shape = self.checkpoint[words].shape
        return next((bits for bits in (4, 8) if len(shape) == 2 and 32 * shape[axis] == bits * columns), scheme.bits)

    def _stored_span(self, configured: int, scales: str, axis: int, size: int) -> int:
        """How many rows or columns share a scale: the config's number (0 for all), unless the scales show another.

        Only the config's may leave a short last group.
        """
        span, shape = configured or size, self.checkpoint[scales].shape
        count = shape[axis] if len(shape) == 2 else 0
        if count and count != -(-size // span) and size % count == 0:
            return size // count
        return span

    def _assemble(
        self,
        module: str,
        weight: Tensor,
        columns: int,
        scales: Tensor,
        zeros: Tensor | None,
        stored_group: int,
        group_index: str,
    ) -> Matrix:
        """From the weight's bytes as the engine format has them, and [rows, groups] scales and zeros."""
        bits = 8 * weight.shape[1] // columns
        group = engine_group(stored_group, columns)
        if group is None:
            problem = f"groups of {stored_group} in {columns} columns are not supported: both must be multiples of 32"
            raise self.checkpoint.error(module, problem)
        order = self._column_order(group_index, stored_group, columns)
        if order is not None and bits == 8:
            weight = weight.take(order, 1)
        elif order is not None:
            weight = weight.then(lambda array: self._gather(array.view(np.int32), order).view(np.uint8), weight.shape)
        parts = {"scales": scales} | ({} if zeros is None else {"zeros": zeros})
        if group != stored_group:
            parts = {name: part.take(np.arange(0, columns, group) // stored_group, 1) for name, part in parts.items()}
        return Matrix(Projection(scales.dtype, bits, group, zeros is not None), {"weight": weight} | parts, order)

    def _column_order(self, name: str, group: int, columns: int) -> Array | None:
        """The columns sorted by their groups, or None if they are already."""
        if name not in self.checkpoint:
            return None
        group_of_column = self.checkpoint.expect(name, (columns,), ["int32", "int64"]).read()
        in_order = np.arange(columns) // group
        if (group_of_column == in_order).all() or (group_of_column == -1).all():  # -1: never filled in
            return None
        order = np.argsort(group_of_column, kind="stable").astype(np.int32)
        if (group_of_column[order] != in_order).any():
            raise self.checkpoint.error(name, f"it does not put {group} columns in each group")
        return order

    def _transposed(self, tensor: Tensor) -> Tensor:
        def transpose(source: Array) -> Array:
            target = self.workers.empty(source.shape[::-1], source.dtype)
            self._by_rows(target, lambda rows: _core.transpose(source[:, rows], target[rows]))
            return target

        return tensor.then(transpose, tensor.shape[::-1])

    def _unpack_awq(self, source: Array) -> Array:
        target = self.workers.empty((8 * source.shape[1], source.shape[0] // 8), np.int32)
        self._by_rows(target, lambda rows: _core.unpack_awq(source[:, rows.start // 8 : rows.stop // 8], target[rows]))
        return target

    def _gather(self, source: Array, order: Array) -> Array:
        target = self.workers.empty(source.shape, np.int32)
        self._by_rows(target, lambda rows: _core.gather_nibbles(source[rows], order, target[rows]))
        return target

    def _by_rows(self, target: Array, work: Callable[[slice], None]) -> None:
        self.workers.split(len(target), target.nbytes, work, _TILE_ROWS)


def _as_bytes(words: Tensor) -> Tensor:
    return words.then(lambda array: array.view(np.uint8), (words.shape[0], 4 * words.shape[1]), "uint8")


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    """Adds 2^(bits - 1) to int8 values."""

    def shift(values: Array) -> Array:
        shifted: Array = values.view(np.uint8).reshape(-1) + np.uint8(1 << bits - 1)
        shifted &= (1 << bits) - 1
        return shifted.reshape(values.shape)

    return signed.then(shift, signed.shape, "uint8")


def _unpacked(zeros: Tensor, rows: int, places: Sequence[int], offset: int) -> Tensor:
    """[rows / n, groups] words to [rows, groups] bytes, where each of a word's n rows lies in one of `places`.

    The offset wraps around, as it did when they were packed.
    """
    bits = 32 // len(places)

    def unpack(words: Array) -> Array:
        values = np.empty((len(words), len(places), words.shape[1]), np.uint8)
        for row, place in enumerate(places):
            values[:, row] = words >> bits * place
        values += offset
        values &= (1 << bits) - 1
        return values.reshape(-1, words.shape[1])[:rows]

    return zeros.then(unpack, (rows, zeros.shape[1]), "uint8")
