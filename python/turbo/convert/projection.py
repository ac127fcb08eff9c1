"""How a matrix is stored, and its place in a model."""

from dataclasses import dataclass

from turbo import _core

FLOATS = ("float32", "float16", "bfloat16")
GROUPS = (128, 64, 32)
COLUMN_MULTIPLE = 8  # of every matrix, and of a head


@dataclass(frozen=True)
class Projection:
    """How a matrix is stored: dense, or in groups along a row, as (integer - zero) * scale or FP8 * scale."""

    dtype: str  # of dense weights, or of the scales
    bits: int = 0  # 0 for dense
    group: int = 0
    zeros: bool = False
    bias: bool = False
    column_order: str = ""  # the tensor that says which input each stored column takes
    fp8: bool = False  # each byte is an e4m3 number

    def core_format(self) -> "_core.MatrixFormat":
        return _core.MatrixFormat(self.dtype, self.bits, self.group, self.zeros, self.fp8)

    def to_core(self) -> "_core.ProjectionSpec":
        return _core.ProjectionSpec(self.core_format(), self.bias, self.column_order)


@dataclass(frozen=True)
class Slot:
    """A matrix's place in a model."""

    name: str
    rows: int
    columns: int
    projection: Projection
    input: str  # equal for matrices that multiply the same activations
    stays_dense: bool = False  # when turbo quantises the model: it is small, and sensitive to rounding
    expert: int | None = None  # which of a layer's experts it belongs to

    def parts(self) -> dict[str, tuple[tuple[int, int], str]]:
        """The shape and type of each tensor that holds the matrix, without its bias."""
        stored = self.projection
        if not stored.bits:
            return {"weight": ((self.rows, self.columns), stored.dtype)}
        groups = (self.rows, self.columns // stored.group)
        parts = {"weight": ((self.rows, self.columns * stored.bits // 8), "uint8"), "scales": (groups, stored.dtype)}
        return parts | ({"zeros": (groups, "uint8")} if stored.zeros else {})


def whole_columns(count: int) -> int:
    return count + -count % COLUMN_MULTIPLE
