"""What a model is, without its weights, and the tensors that go with it. It mirrors models/spec.h."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from turbo import _core
from turbo.convert.rope import Rope

FLOATS = ("float32", "float16", "bfloat16")
GROUPS = (128, 64, 32)
COLUMN_MULTIPLE = 8  # of every matrix, and of a head
LARGEST_HEAD = 256
LARGEST_DELTA_NET_HEAD = 128
TAPS = 4  # of DeltaNet's convolution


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
class Attention:
    NAME: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    window: int  # 0 for the whole context
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    gate: Projection | None = None  # whose sigmoid multiplies the input of `o`

    def slots(self, name: str, hidden: int) -> Iterator["Slot"]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield Slot(f"{name}.q", queries, hidden, self.q, name)
        yield Slot(f"{name}.k", keys, hidden, self.k, name)
        yield Slot(f"{name}.v", keys, hidden, self.v, name)
        if self.gate:
            yield Slot(f"{name}.gate", queries, hidden, self.gate, name)
        yield Slot(f"{name}.o", hidden, queries, self.o, f"{name}.o")

    def norms(self) -> dict[str, int]:
        return {"q_norm": self.head_dim, "k_norm": self.head_dim} if self.qk_norm else {}

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "Attention":
        q, k, v, o = (by_slot[f"{name}.{part}"] for part in "qkvo")
        return replace(self, q=q, k=k, v=v, o=o, gate=self.gate and by_slot[f"{name}.gate"])

    def to_core(self) -> "_core.AttentionSpec":
        return _core.AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            qk_norm=self.qk_norm,
            window=self.window,
            q=self.q.to_core(),
            k=self.k.to_core(),
            v=self.v.to_core(),
            o=self.o.to_core(),
            gate=self.gate.to_core() if self.gate else None,
        )


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. Its queries, keys and values are the channels of a causal convolution."""

    NAME: ClassVar[str] = "delta_net"
    MATRICES: ClassVar[tuple[str, ...]] = ("q", "k", "v", "gate", "beta", "decay", "o")

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    q: Projection
    k: Projection
    v: Projection
    gate: Projection
    beta: Projection
    decay: Projection
    o: Projection

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def slots(self, name: str, hidden: int) -> Iterator["Slot"]:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        yield Slot(f"{name}.q", keys, hidden, self.q, name)
        yield Slot(f"{name}.k", keys, hidden, self.k, name)
        yield Slot(f"{name}.v", values, hidden, self.v, name)
        yield Slot(f"{name}.gate", values, hidden, self.gate, name)
        yield Slot(f"{name}.beta", self.value_heads, hidden, self.beta, name, stays_dense=True)
        yield Slot(f"{name}.decay", self.value_heads, hidden, self.decay, name, stays_dense=True)
        yield Slot(f"{name}.o", hidden, values, self.o, f"{name}.o")

    def norms(self) -> dict[str, int]:
        return {"norm": self.value_dim}

    def tables(self) -> dict[str, tuple[int, ...]]:
        return {"convolution": (TAPS, self.channels), "log_rate": (self.value_heads,), "step_bias": (self.value_heads,)}

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "DeltaNet":
        matrices = (by_slot[f"{name}.{part}"] for part in self.MATRICES)
        return DeltaNet(self.key_heads, self.value_heads, self.key_dim, self.value_dim, *matrices)

    def to_core(self) -> "_core.DeltaNetSpec":
        return _core.DeltaNetSpec(
            key_heads=self.key_heads,
            value_heads=self.value_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            **{part: getattr(self, part).to_core() for part in self.MATRICES},
        )


@dataclass(frozen=True)
class FeedForward:
    width: int
    gate: Projection
    up: Projection
    down: Projection

    def to_core(self) -> "_core.FeedForwardSpec":
        return _core.FeedForwardSpec(
            width=self.width, gate=self.gate.to_core(), up=self.up.to_core(), down=self.down.to_core()
        )


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    feed_forward: FeedForward


@dataclass(frozen=True)
class Slot:
    """A matrix's place in a model."""

    name: str
    rows: int
    columns: int
    projection: Projection
    input: str  # equal for matrices that multiply the same activations
    stays_dense: bool = False  # when turbo quantises the model: it is small, and sensitive to rounding

    def parts(self) -> dict[str, tuple[tuple[int, int], str]]:
        """The shape and type of each tensor that holds the matrix, without its bias."""
        stored = self.projection
        if not stored.bits:
            return {"weight": ((self.rows, self.columns), stored.dtype)}
        groups = (self.rows, self.columns // stored.group)
        parts = {"weight": ((self.rows, self.columns * stored.bits // 8), "uint8"), "scales": (groups, stored.dtype)}
        return parts | ({"zeros": (groups, "uint8")} if stored.zeros else {})


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int  # the longest session, RoPE's scaling included
    norm_epsilon: float
    rope: Rope
    embedding: Projection
    head: Projection | None  # None if it is the embedding
    layers: tuple[Layer, ...]

    def slots(self) -> Iterator[Slot]:
        hidden = self.hidden
        yield Slot("embedding", self.vocabulary, hidden, self.embedding, "embedding")
        for index, layer in enumerate(self.layers):
            yield from layer.mixer.slots(f"layers.{index}.{layer.mixer.NAME}", hidden)
            feed_forward, name = layer.feed_forward, f"layers.{index}.feed_forward"
            yield Slot(f"{name}.gate", feed_forward.width, hidden, feed_forward.gate, name)
            yield Slot(f"{name}.up", feed_forward.width, hidden, feed_forward.up, name)
            yield Slot(f"{name}.down", hidden, feed_forward.width, feed_forward.down, f"{name}.down")
        if self.head is not None:
            yield Slot("head", self.vocabulary, hidden, self.head, "head")

    def norms(self) -> Iterator[tuple[str, int]]:
        """The name and size of each norm."""
        for index, layer in enumerate(self.layers):
            yield f"layers.{index}.mixer_norm", self.hidden
            for part, size in layer.mixer.norms().items():
                yield f"layers.{index}.{layer.mixer.NAME}.{part}", size
            yield f"layers.{index}.feed_forward_norm", self.hidden
        yield "norm", self.hidden

    def tables(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of each weight that is not a matrix, the norms included."""
        yield from ((name, (size,)) for name, size in self.norms())
        for index, layer in enumerate(self.layers):
            if isinstance(layer.mixer, DeltaNet):
                yield from ((f"layers.{index}.delta_net.{part}", shape) for part, shape in layer.mixer.tables().items())

    def with_projections(self, by_slot: Mapping[str, Projection]) -> "ModelSpec":
        """The same model, stored in another way. It is tied if there is no "head"."""
        layers = []
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer.with_projections(f"layers.{index}.{layer.mixer.NAME}", by_slot)
            gate, up, down = (by_slot[f"layers.{index}.feed_forward.{part}"] for part in ("gate", "up", "down"))
            layers.append(Layer(mixer, FeedForward(layer.feed_forward.width, gate, up, down)))
        return replace(self, embedding=by_slot["embedding"], head=by_slot.get("head"), layers=tuple(layers))

    def to_core(self, token_limit: int, session_len: int | None) -> "_core.ModelSpec":
        """`token_limit` is the tokenizer's size, and `session_len` the user's setting."""
        context = self.context
        if self.rope.kind == "dynamic" and session_len is None:
            context = self.rope.trained_context  # a longer one changes every answer, so it has to be asked for
        return _core.ModelSpec(
            vocabulary=self.vocabulary,
            token_limit=min(token_limit, self.vocabulary),
            hidden=self.hidden,
            context=context,
            norm_epsilon=self.norm_epsilon,
            rope_frequencies=self.rope.frequencies(session_len or context).tolist(),
            rope_scale=self.rope.scale,
            embedding=self.embedding.core_format(),
            tied=self.head is None,
            head=(self.head or self.embedding).to_core(),
            layers=[_core.LayerSpec(layer.mixer.to_core(), layer.feed_forward.to_core()) for layer in self.layers],
        )
