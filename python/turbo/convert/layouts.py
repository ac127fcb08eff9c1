"""Reads one matrix of a checkpoint, however it is stored, as the engine format has it.

Each 4-bit layout packs eight integers into an int32 word:

    layout              weight                scales           zeros
    AWQ                 [columns, rows / 8]   [groups, rows]   [groups, rows / 8], both with interleaved rows
    GPTQ                [columns / 8, rows]   [groups, rows]   [groups, rows / 8]
    compressed-tensors  [rows, columns / 8]   [rows, groups]   [rows / 8, groups]
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from turbo import _core
from turbo.convert.schemes import Scheme, engine_group
from turbo.convert.spec import FLOATS, Projection
from turbo.convert.tensors import Checkpoint, Matrix, Tensor
from turbo.convert.workers import Array, Workers

_WORDS = ("int32",)
_PLAIN_NIBBLES = (0, 1, 2, 3, 4, 5, 6, 7)  # where each of a word's eight rows lies
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
_MIDDLE = 8  # the zero of symmetric weights
_TILE_ROWS = 128  # threads share out whole tiles of the transpositions


@dataclass(frozen=True)
class MatrixReader:
    checkpoint: Checkpoint
    scheme: Scheme | None
    workers: Workers

    def is_quantized(self, module: str) -> bool:
        return f"{module}.qweight" in self.checkpoint or f"{module}.weight_packed" in self.checkpoint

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
        if self.scheme.method == "compressed-tensors":
            return self._compressed_tensors(self.scheme, module, rows, columns)
        return self._awq_or_gptq(self.scheme, module, rows, columns)

    def _awq_or_gptq(self, scheme: Scheme, module: str, rows: int, columns: int) -> Matrix:
        expect, awq = self.checkpoint.expect, scheme.method == "awq"
        if rows % 8:
            raise self.checkpoint.error(module, f"its {rows} rows cannot be packed in eights")
        if awq:
            words = expect(f"{module}.qweight", (columns, rows // 8), _WORDS)
            words = words.then(self._unpack_awq, (rows, columns // 8))
        else:
            words = self._transposed(expect(f"{module}.qweight", (columns // 8, rows), _WORDS))
        group = self._stored_group(scheme, f"{module}.scales", 0, columns)
        groups = -(-columns // group)
        scales = self._transposed(expect(f"{module}.scales", (groups, rows), FLOATS))
        packed = expect(f"{module}.qzeros", (groups, rows // 8), _WORDS)
        middles = np.uint32((_MIDDLE - scheme.zero_offset) * 0x11111111)
        if scheme.symmetric and (packed.read().view(np.uint32) == middles).all():
            zeros = None
        else:
            zeros = _unpacked(
                self._transposed(packed), rows, _AWQ_NIBBLES if awq else _PLAIN_NIBBLES, scheme.zero_offset
            )
        return self._assemble(module, words, scales, zeros, group, f"{module}.g_idx")

    def _compressed_tensors(self, scheme: Scheme, module: str, rows: int, columns: int) -> Matrix:
        expect = self.checkpoint.expect
        words = expect(f"{module}.weight_packed", (rows, columns // 8), _WORDS)
        group = self._stored_group(scheme, f"{module}.weight_scale", 1, columns)
        groups = -(-columns // group)
        scales = expect(f"{module}.weight_scale", (rows, groups), FLOATS)
        name = f"{module}.weight_zero_point"
        if scheme.symmetric and name not in self.checkpoint:
            zeros = None
        elif self.checkpoint[name].dtype == "int8":  # as early releases wrote them
            signed = expect(name, (rows, groups), ["int8"])
            zeros = signed.then(lambda values: (values + _MIDDLE).view(np.uint8) & 15, signed.shape, "uint8")
        else:
            zeros = _unpacked(expect(name, (-(-rows // 8), groups), _WORDS), rows, _PLAIN_NIBBLES, 0)
        return self._assemble(module, words, scales, zeros, group, f"{module}.weight_g_idx")

    def _stored_group(self, scheme: Scheme, scales: str, axis: int, columns: int) -> int:
        """The config's group, unless the scales show another. Only the config's may leave a short last group."""
        group, shape = scheme.group or columns, self.checkpoint[scales].shape
        groups = shape[axis] if len(shape) == 2 else 0
        if groups and groups != -(-columns // group) and columns % groups == 0:
            return columns // groups
        return group

    def _assemble(
        self, module: str, words: Tensor, scales: Tensor, zeros: Tensor | None, stored_group: int, group_index: str
    ) -> Matrix:
        """From [rows, columns / 8] words, and [rows, groups] scales and zeros."""
        rows, columns = words.shape[0], 8 * words.shape[1]
        group = engine_group(stored_group, columns)
        if group is None:
            problem = f"groups of {stored_group} in {columns} columns are not supported: both must be multiples of 32"
            raise self.checkpoint.error(module, problem)
        order = self._column_order(group_index, stored_group, columns)
        if order is not None:
            words = words.then(lambda array: self._gather(array, order), words.shape)
        parts = {"scales": scales} | ({} if zeros is None else {"zeros": zeros})
        if group != stored_group:
            parts = {name: part.take(np.arange(0, columns, group) // stored_group, 1) for name, part in parts.items()}
        weight = words.then(lambda array: array.view(np.uint8), (rows, columns // 2), "uint8")
        return Matrix(Projection(scales.dtype, 4, group, zeros is not None), {"weight": weight} | parts, order)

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


def _unpacked(zeros: Tensor, rows: int, nibbles: tuple[int, ...], offset: int) -> Tensor:
    """[rows / 8, groups] words to [rows, groups] bytes. The offset wraps around, as it did when they were packed."""

    def unpack(words: Array) -> Array:
        values = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for row, nibble in enumerate(nibbles):
            values[:, row] = words >> 4 * nibble
        values += offset
        values &= 15
        return values.reshape(-1, words.shape[1])[:rows]

    return zeros.then(unpack, (rows, zeros.shape[1]), "uint8")
