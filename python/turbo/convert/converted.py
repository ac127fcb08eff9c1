"""A folder in the engine format, and its turbo.json. docs/format.md is the contract: every release reads version 1."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from turbo.convert.fields import Fields
from turbo.convert.rope import KINDS, Rope, check_rope
from turbo.convert.schemes import FORMATS
from turbo.convert.sources import Source
from turbo.convert.spec import (
    FLOATS,
    GROUPS,
    MOST_EXPERTS,
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    Layer,
    ModelSpec,
    Projection,
)
from turbo.convert.tensors import Checkpoint, Tensor, Weights
from turbo.convert.workers import Array, Workers
from turbo.errors import ModelError

MANIFEST = "turbo.json"
WEIGHTS = "weights.safetensors"  # not model.safetensors, which transformers would load as a model without weights
FORMAT_VERSION = 1

_MATRIX_BITS = {"dense": 0, "int4": 4, "int8": 8, "fp8": 8}  # by kind


@dataclass(frozen=True)
class ConvertedModel:
    spec: ModelSpec
    format: str  # of the checkpoint that it was made from
    files: list[str]  # all that the converter wrote beside turbo.json

    @classmethod
    def read(cls, manifest: Fields) -> "ConvertedModel":
        version = manifest.integer("format_version")
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{manifest.file} has format version {version}, but this release reads up to {FORMAT_VERSION}: "
                "upgrade turbo, or convert the model again"
            )
        spec = _read_spec(manifest.object("model"))
        return cls(spec, manifest.choice("source_format", FORMATS), manifest.texts("files"))

    def manifest(self) -> dict[str, Any]:
        model = _spec_json(self.spec)
        return {"format_version": FORMAT_VERSION, "source_format": self.format, "files": self.files, "model": model}

    def estimated_spec(self) -> ModelSpec:
        return self.spec

    def weight_files(self, source: Source) -> list[str]:
        return [name for name in self.files if name.endswith(".safetensors") and "/" not in name]

    def weights(self, checkpoint: Checkpoint, workers: Workers) -> Weights:
        tensors: dict[str, Tensor] = {}

        def expect(name: str, shape: tuple[int, ...], *dtypes: str) -> None:
            tensors[name] = checkpoint.expect(name, shape, dtypes)

        for slot in self.spec.slots():
            stored = slot.projection
            if stored.bits and slot.columns % stored.group:
                raise checkpoint.error(slot.name, f"groups of {stored.group} do not divide its {slot.columns} columns")
            for part, (shape, dtype) in slot.parts().items():
                expect(f"{slot.name}.{part}", shape, dtype)
            if stored.fp8:
                tensors[f"{slot.name}.weight"] = checkpoint.fp8_codes(f"{slot.name}.weight")
            if stored.zeros:
                name = f"{slot.name}.zeros"
                tensors[name] = _within_bits(checkpoint, name, stored.bits)
            if stored.bias:
                expect(f"{slot.name}.bias", (slot.rows,), *FLOATS)
            if stored.column_order:
                expect(stored.column_order, (slot.columns,), "int32")
                if (np.sort(tensors[stored.column_order].read()) != np.arange(slot.columns)).any():
                    raise checkpoint.error(stored.column_order, "it does not name each column once")
        for name, table_shape in self.spec.tables():
            expect(f"{name}.weight", table_shape, *FLOATS)
        if unused := checkpoint.unused():
            raise checkpoint.error(unused[0], f"the model in {MANIFEST} has no place for this tensor")
        return Weights(self.spec, tensors)


def _within_bits(checkpoint: Checkpoint, name: str, bits: int) -> Tensor:
    def check(zeros: Array) -> Array:
        if int(zeros.max()) >> bits:
            raise checkpoint.error(name, f"it holds {zeros.max()}, which is beyond {bits} bits")
        return zeros

    return checkpoint[name].then(check, checkpoint[name].shape)


# The keys are spelled out on both sides, so that renaming a field in the code cannot change the format.


def _spec_json(spec: ModelSpec) -> dict[str, Any]:
    return {
        "vocabulary": spec.vocabulary,
        "hidden": spec.hidden,
        "context": spec.context,
        "norm": {"kind": "rms", "epsilon": spec.norm_epsilon},
        "rope": _rope_json(spec.rope),
        "embedding": _projection_json(spec.embedding),
        "head": "tied" if spec.head is None else _projection_json(spec.head),
        "layers": [
            {"mixer": _mixer_json(layer.mixer), "feed_forward": _feed_forward_json(layer.feed_forward)}
            for layer in spec.layers
        ],
    }


def _read_spec(model: Fields) -> ModelSpec:
    model.object("norm").choice("kind", ["rms"])
    layers = tuple(
        Layer(_read_mixer(layer.object("mixer")), _read_feed_forward(layer.object("feed_forward")))
        for layer in model.objects("layers")
    )
    if not layers:
        raise model.error("layers", "is missing")
    return ModelSpec(
        vocabulary=model.integer("vocabulary"),
        hidden=model.integer("hidden"),
        context=model.integer("context"),
        norm_epsilon=model.object("norm").number("epsilon"),
        rope=_read_rope(model.object("rope")),
        embedding=_read_projection(model.object("embedding")),
        head=None if model.values.get("head") == "tied" else _read_projection(model.object("head")),
        layers=layers,
    )


def _rope_json(rope: Rope) -> dict[str, Any]:
    return {
        "kind": rope.kind,
        "theta": rope.theta,
        "dimensions": rope.dimensions,
        "trained_context": rope.trained_context,
        "factor": rope.factor,
        "fast_turns": rope.fast_turns,
        "slow_turns": rope.slow_turns,
        "truncate": rope.truncate,
        "scale": rope.scale,
    }


def _read_rope(fields: Fields) -> Rope:
    rope = Rope(
        kind=fields.choice("kind", KINDS),
        theta=fields.number("theta"),
        dimensions=fields.integer("dimensions"),
        trained_context=fields.integer("trained_context"),
        factor=fields.number("factor"),
        fast_turns=fields.number("fast_turns", zero=True),
        slow_turns=fields.number("slow_turns", zero=True),
        truncate=fields.flag("truncate"),
        scale=fields.number("scale"),
    )
    return check_rope(rope, fields)


def _mixer_json(mixer: Attention | DeltaNet) -> dict[str, Any]:
    return _attention_json(mixer) if isinstance(mixer, Attention) else _delta_net_json(mixer)


def _read_mixer(fields: Fields) -> Attention | DeltaNet:
    kind = fields.choice("kind", ["attention", "gated_attention", "delta_net"])
    return _read_delta_net(fields) if kind == "delta_net" else _read_attention(fields, gated=kind == "gated_attention")


def _attention_json(mixer: Attention) -> dict[str, Any]:
    return {
        "kind": "gated_attention" if mixer.gate else "attention",
        "heads": mixer.heads,
        "kv_heads": mixer.kv_heads,
        "head_dim": mixer.head_dim,
        "qk_norm": mixer.qk_norm,
        "window": mixer.window,
        "q": _projection_json(mixer.q),
        "k": _projection_json(mixer.k),
        "v": _projection_json(mixer.v),
        "o": _projection_json(mixer.o),
    } | ({"gate": _projection_json(mixer.gate)} if mixer.gate else {})


def _read_attention(fields: Fields, gated: bool) -> Attention:
    heads, kv_heads, head_dim = (fields.integer(key) for key in ("heads", "kv_heads", "head_dim"))
    q, k, v, o = (_read_projection(fields.object(key)) for key in "qkvo")
    gate, window = _read_projection(fields.object("gate")) if gated else None, fields.integer("window", least=0)
    return Attention(heads, kv_heads, head_dim, fields.flag("qk_norm"), window, q, k, v, o, gate)


def _delta_net_json(mixer: DeltaNet) -> dict[str, Any]:
    return {
        "kind": "delta_net",
        "key_heads": mixer.key_heads,
        "value_heads": mixer.value_heads,
        "key_dim": mixer.key_dim,
        "value_dim": mixer.value_dim,
        **{key: _projection_json(getattr(mixer, key)) for key in DeltaNet.MATRICES},
    }


def _read_delta_net(fields: Fields) -> DeltaNet:
    key_heads, value_heads = fields.integer("key_heads"), fields.integer("value_heads")
    matrices = (_read_projection(fields.object(key)) for key in DeltaNet.MATRICES)
    return DeltaNet(key_heads, value_heads, fields.integer("key_dim"), fields.integer("value_dim"), *matrices)


def _feed_forward_json(feed_forward: FeedForward | Experts) -> dict[str, Any]:
    if isinstance(feed_forward, Experts):
        return _experts_json(feed_forward)
    return {
        "kind": "swiglu",
        "width": feed_forward.width,
        "gate": _projection_json(feed_forward.gate),
        "up": _projection_json(feed_forward.up),
        "down": _projection_json(feed_forward.down),
    }


def _read_feed_forward(fields: Fields) -> FeedForward | Experts:
    return _read_experts(fields) if fields.choice("kind", ["swiglu", "experts"]) == "experts" else _read_swiglu(fields)


def _read_swiglu(fields: Fields) -> FeedForward:
    fields.choice("kind", ["swiglu"])
    gate, up, down = (_read_projection(fields.object(key)) for key in ("gate", "up", "down"))
    return FeedForward(fields.integer("width"), gate, up, down)


def _experts_json(experts: Experts) -> dict[str, Any]:
    keys = {
        "kind": "experts",
        "count": experts.count,
        "chosen": experts.chosen,
        "width": experts.width,
        "normalize": experts.normalize,
        "router": _projection_json(experts.router),
        "gate_up": _projection_json(experts.gate_up),
        "down": _projection_json(experts.down),
    }
    if experts.shared:
        keys |= {"shared": _feed_forward_json(experts.shared), "shared_gate": _projection_json(experts.shared_gate)}
    return keys


def _read_experts(fields: Fields) -> Experts:
    router, gate_up, down = (_read_projection(fields.object(key)) for key in ("router", "gate_up", "down"))
    for key, stored in (("gate_up", gate_up), ("down", down)):
        if stored.bias or stored.column_order:
            raise fields.unsupported(key, "experts without a bias or a column order")
    count, shared = fields.integer("count", most=MOST_EXPERTS), "shared" in fields
    return Experts(
        count=count,
        chosen=fields.integer("chosen", most=count),
        width=fields.integer("width"),
        normalize=fields.flag("normalize"),
        router=router,
        gate_up=gate_up,
        down=down,
        shared=_read_swiglu(fields.object("shared")) if shared else None,
        shared_gate=_read_projection(fields.object("shared_gate")) if shared else router,
    )


def _projection_json(projection: Projection) -> dict[str, Any]:
    optional = {
        "group": projection.group,
        "zeros": projection.zeros,
        "bias": projection.bias,
        "column_order": projection.column_order,
    }
    kind = "fp8" if projection.fp8 else f"int{projection.bits}" if projection.bits else "dense"
    return {"kind": kind, "dtype": projection.dtype} | {key: value for key, value in optional.items() if value}


def _read_projection(fields: Fields) -> Projection:
    kind = fields.choice("kind", list(_MATRIX_BITS))
    bits = _MATRIX_BITS[kind]
    if bits and fields.integer("group") not in GROUPS:
        raise fields.unsupported("group", "32, 64 and 128")
    return Projection(
        dtype=fields.choice("dtype", FLOATS),
        bits=bits,
        group=fields.integer("group") if bits else 0,
        zeros=bool(bits) and fields.flag("zeros", False),
        bias=fields.flag("bias", False),
        column_order=fields.text("column_order", ""),
        fp8=kind == "fp8",
    )
