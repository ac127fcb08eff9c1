"""What a model is, without its weights, and the tensors that go with it. It mirrors models/spec.h."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from turbo import _core
from turbo.convert.rope import Rope

FLOATS = ("float32", "float16", "bfloat16")
GROUPS = (128, 64, 32)
COLUMN_MULTIPLE = 8  # of every matrix, and of a head
LARGEST_HEAD = 256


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
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    window: int  # 0 for the whole context
    q: Projection
    k: Projection
    v: Projection
    o: Projection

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
    mixer: Attention
    feed_forward: FeedForward


@dataclass(frozen=True)
class Slot:
    """A matrix's place in a model."""

    name: str
    rows: int
    columns: int
    projection: Projection
    input: str  # equal for matrices that multiply the same activations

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
            mixer, name = layer.mixer, f"layers.{index}.attention"
            queries, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
            yield Slot(f"{name}.q", queries, hidden, mixer.q, name)
            yield Slot(f"{name}.k", keys, hidden, mixer.k, name)
            yield Slot(f"{name}.v", keys, hidden, mixer.v, name)
            yield Slot(f"{name}.o", hidden, queries, mixer.o, f"{name}.o")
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
            if layer.mixer.qk_norm:
                yield f"layers.{index}.attention.q_norm", layer.mixer.head_dim
                yield f"layers.{index}.attention.k_norm", layer.mixer.head_dim
            yield f"layers.{index}.feed_forward_norm", self.hidden
        yield "norm", self.hidden

    def with_projections(self, by_slot: Mapping[str, Projection]) -> "ModelSpec":
        """The same model, stored in another way. It is tied if there is no "head"."""
        layers = []
        for index, layer in enumerate(self.layers):
            q, k, v, o = (by_slot[f"layers.{index}.attention.{part}"] for part in "qkvo")
            gate, up, down = (by_slot[f"layers.{index}.feed_forward.{part}"] for part in ("gate", "up", "down"))
            layers.append(
                Layer(replace(layer.mixer, q=q, k=k, v=v, o=o), FeedForward(layer.feed_forward.width, gate, up, down))
            )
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
