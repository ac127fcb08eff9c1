"""What a model is, without its weights, and the tensors that go with it. It mirrors models/spec.h."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from turbo import _core
from turbo.convert.projection import Projection, Slot
from turbo.convert.rope import Rope
from turbo.convert.vision import Vision

LARGEST_HEAD = 256
LARGEST_DELTA_NET_HEAD = 128
TAPS = 4  # of DeltaNet's convolution
MOST_EXPERTS = 1024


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

    def slots(self, name: str, hidden: int) -> Iterator[Slot]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield Slot(f"{name}.q", queries, hidden, self.q, name)
        yield Slot(f"{name}.k", keys, hidden, self.k, name)
        yield Slot(f"{name}.v", keys, hidden, self.v, name)
        if self.gate:
            yield Slot(f"{name}.gate", queries, hidden, self.gate, name)
        yield Slot(f"{name}.o", hidden, queries, self.o, f"{name}.o")

    def tables(self) -> dict[str, tuple[int, ...]]:
        return {"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)} if self.qk_norm else {}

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

    def slots(self, name: str, hidden: int) -> Iterator[Slot]:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        yield Slot(f"{name}.q", keys, hidden, self.q, name)
        yield Slot(f"{name}.k", keys, hidden, self.k, name)
        yield Slot(f"{name}.v", values, hidden, self.v, name)
        yield Slot(f"{name}.gate", values, hidden, self.gate, name)
        yield Slot(f"{name}.beta", self.value_heads, hidden, self.beta, name, stays_dense=True)
        yield Slot(f"{name}.decay", self.value_heads, hidden, self.decay, name, stays_dense=True)
        yield Slot(f"{name}.o", hidden, values, self.o, f"{name}.o")

    def tables(self) -> dict[str, tuple[int, ...]]:
        heads = (self.value_heads,)
        return {"norm": (self.value_dim,), "convolution": (TAPS, self.channels), "log_rate": heads, "step_bias": heads}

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

    def slots(self, name: str, hidden: int) -> Iterator[Slot]:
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

    def slots(self, name: str, hidden: int) -> Iterator[Slot]:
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

    def slots(self, name: str, hidden: int) -> Iterator[Slot]:
        yield from self.mixer.slots(f"{name}.{self.mixer.NAME}", hidden)
        yield from self.feed_forward.slots(f"{name}.feed_forward", hidden)

    def tables(self, name: str, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield f"{name}.mixer_norm.weight", (hidden,)
        yield from ((f"{name}.{self.mixer.NAME}.{part}.weight", shape) for part, shape in self.mixer.tables().items())
        yield f"{name}.feed_forward_norm.weight", (hidden,)

    def with_projections(self, name: str, by_slot: Mapping[str, Projection]) -> "Layer":
        mixer = self.mixer.with_projections(f"{name}.{self.mixer.NAME}", by_slot)
        return Layer(mixer, self.feed_forward.with_projections(f"{name}.feed_forward", by_slot))

    def to_core(self) -> "_core.LayerSpec":
        return _core.LayerSpec(self.mixer.to_core(), self.feed_forward.to_core())


@dataclass(frozen=True)
class Mtp:
    """A multi-token-prediction head: one more layer, which guesses the token after the next."""

    NORMS: ClassVar[tuple[str, ...]] = ("mtp.embedding_norm", "mtp.hidden_norm", "mtp.norm")

    input: Projection  # of the next token's embedding, beside the decoder's output
    layer: Layer
    head: Projection | None = None  # a coarser copy of the model's own, which is quicker to read

    def slots(self, hidden: int, vocabulary: int) -> Iterator[Slot]:
        yield Slot("mtp.input", hidden, 2 * hidden, self.input, "mtp.input", stays_dense=True)
        yield from self.layer.slots("mtp.layer", hidden)
        if self.head:
            yield Slot("mtp.head", vocabulary, hidden, self.head, "mtp.head")

    def tables(self, hidden: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from ((f"{name}.weight", (hidden,)) for name in self.NORMS)
        yield from self.layer.tables("mtp.layer", hidden)

    def with_projections(self, by_slot: Mapping[str, Projection]) -> "Mtp":
        return Mtp(by_slot["mtp.input"], self.layer.with_projections("mtp.layer", by_slot), by_slot.get("mtp.head"))

    def to_core(self) -> "_core.MtpSpec":
        head = self.head.to_core() if self.head else None
        return _core.MtpSpec(input=self.input.to_core(), layer=self.layer.to_core(), head=head)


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
    vision: Vision | None = None
    mtp: Mtp | None = None

    def slots(self) -> Iterator[Slot]:
        hidden = self.hidden
        yield Slot("embedding", self.vocabulary, hidden, self.embedding, "embedding")
        for index, layer in enumerate(self.layers):
            yield from layer.slots(f"layers.{index}", hidden)
        if self.head is not None:
            yield Slot("head", self.vocabulary, hidden, self.head, "head")
        if self.vision:
            yield from self.vision.slots(hidden)
        if self.mtp:
            yield from self.mtp.slots(hidden, self.vocabulary)

    def tables(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of each tensor that is not part of a matrix."""
        for index, layer in enumerate(self.layers):
            yield from layer.tables(f"layers.{index}", self.hidden)
        yield "norm.weight", (self.hidden,)
        if self.vision:
            yield from self.vision.tables()
        if self.mtp:
            yield from self.mtp.tables(self.hidden)

    def norms(self) -> Iterator[tuple[str, int]]:
        """The name and size of each RMS norm of the decoder and of the head that drafts."""
        for name, shape in replace(self, vision=None).tables():
            if name.endswith("norm.weight"):
                yield name.removesuffix(".weight"), shape[0]

    def with_layers(self, change: Callable[[Layer], Layer]) -> "ModelSpec":
        """Changes every layer, the one that drafts included."""
        mtp = self.mtp and replace(self.mtp, layer=change(self.mtp.layer))
        return replace(self, layers=tuple(map(change, self.layers)), mtp=mtp)

    def with_projections(self, by_slot: Mapping[str, Projection]) -> "ModelSpec":
        """The same model, stored in another way. It is tied if there is no "head"."""
        return replace(
            self,
            embedding=by_slot["embedding"],
            head=by_slot.get("head"),
            layers=tuple(layer.with_projections(f"layers.{index}", by_slot) for index, layer in enumerate(self.layers)),
            vision=self.vision and self.vision.with_projections(by_slot),
            mtp=self.mtp and self.mtp.with_projections(by_slot),
        )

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
            layers=[layer.to_core() for layer in self.layers],
            vision=self.vision.to_core() if self.vision else None,
            rope_sections=self.vision.rope_sections if self.vision else (0, 0),
            mtp=self.mtp.to_core() if self.mtp else None,
        )
