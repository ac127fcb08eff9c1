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
MOST_EXPERTS = 1024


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

    def slots(self, name: str, hidden: int) -> Iterator["Slot"]:
        yield Slot(f"{name}.gate", self.width, hidden, self.gate, name)
        yield Slot(f"{name}.up", self.width, hidden, self.up, name)
        yield Slot(f"{name}.down", hidden, self.width, self.down, f"{name}.down")

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "FeedForward":
        return FeedForward(self.width, *(by_slot[f"{name}.{part}"] for part in ("gate", "up", "down")))

    def to_core(self) -> "_core.FeedForwardSpec":
        return _core.FeedForwardSpec(
            width=self.width, gate=self.gate.to_core(), up=self.up.to_core(), down=self.down.to_core()
        )


@dataclass(frozen=True)
class Experts:
    """Feed-forward blocks that are all stored alike, of which a router chooses some for each token."""

    count: int
    chosen: int
    width: int
    normalize: bool  # the chosen experts' weights add up to 1
    router: Projection
    gate_up: Projection
    down: Projection
    shared: FeedForward | None  # an expert that every token takes
    shared_gate: Projection  # whose sigmoid weighs that one

    def slots(self, name: str, hidden: int) -> Iterator["Slot"]:
        yield Slot(f"{name}.router", self.count, hidden, self.router, name, stays_dense=True)
        if self.shared:
            yield Slot(f"{name}.shared_gate", 1, hidden, self.shared_gate, name, stays_dense=True)
            yield from self.shared.slots(f"{name}.shared", hidden)
        for expert in range(self.count):
            gate, up, down = (f"{name}.experts.{part}.{expert}" for part in ("gate", "up", "down"))
            yield Slot(gate, self.width, hidden, self.gate_up, name, expert=expert)
            yield Slot(up, self.width, hidden, self.gate_up, name, expert=expert)
            yield Slot(down, hidden, self.width, self.down, down, expert=expert)

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "Experts":
        """The first expert speaks for all."""
        return replace(
            self,
            router=by_slot[f"{name}.router"],
            gate_up=by_slot[f"{name}.experts.gate.0"],
            down=by_slot[f"{name}.experts.down.0"],
            shared=self.shared and self.shared.with_projections(f"{name}.shared", by_slot),
            shared_gate=by_slot[f"{name}.shared_gate" if self.shared else f"{name}.router"],
        )

    def to_core(self) -> "_core.FeedForwardSpec":
        return _core.FeedForwardSpec.of_experts(
            self.shared.to_core() if self.shared else None,
            count=self.count,
            chosen=self.chosen,
            width=self.width,
            normalize=self.normalize,
            router=self.router.to_core(),
            gate_up=self.gate_up.core_format(),
            down=self.down.core_format(),
            shared_gate=self.shared_gate.to_core(),
        )


@dataclass(frozen=True)
class Layer:
    mixer: Attention | DeltaNet
    feed_forward: FeedForward | Experts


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
            yield from layer.feed_forward.slots(f"layers.{index}.feed_forward", hidden)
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
            feed_forward = layer.feed_forward.with_projections(f"layers.{index}.feed_forward", by_slot)
            layers.append(Layer(mixer, feed_forward))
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
