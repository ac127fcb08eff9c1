"""Qwen3.5 and 3.6: layers of Gated DeltaNet, with gated attention in every few, and one more that drafts."""

from dataclasses import replace
from functools import partial

import numpy as np

from turbo.convert.families import qwen_tower
from turbo.convert.families.decoder import (
    Family,
    Origin,
    Place,
    decoder_origins,
    describe_decoder,
    inherit,
    read_layer_types,
    stored_layers,
)
from turbo.convert.fields import Fields
from turbo.convert.projection import COLUMN_MULTIPLE, Projection
from turbo.convert.spec import LARGEST_DELTA_NET_HEAD, TAPS, Attention, DeltaNet, ModelSpec, Mtp
from turbo.convert.workers import Array

_MTP_MODULES = {
    "mtp.input": "mtp.fc",
    "mtp.embedding_norm": "mtp.pre_fc_norm_embedding",
    "mtp.hidden_norm": "mtp.pre_fc_norm_hidden",
    "mtp.norm": "mtp.norm",
}


def text_config(config: Fields) -> Fields:
    """The text model's fields, whether or not they are nested beside a vision model's."""
    return inherit(config.object("text_config"), config) if "text_config" in config else config


def describe_hybrid(text: Fields) -> ModelSpec:
    if not text.flag("attn_output_gate", True):
        raise text.unsupported("attn_output_gate", "true")
    text.choice("output_gate_type", ["silu", "swish"], "silu")
    spec = describe_decoder(
        text.overridden({"layer_types": None}),
        biases=["q", "k", "v", "o"] if text.flag("attention_bias", False) else [],
        qk_norm=True,
        default_head_dim=256,
        default_turned=0.25,
    )
    attention = spec.layers[0].mixer
    assert isinstance(attention, Attention)
    mixers: dict[str, Attention | DeltaNet] = {
        "full_attention": replace(attention, gate=attention.q),
        "linear_attention": _delta_net(text, spec.embedding),
    }
    kinds = read_layer_types(text, mixers.keys()) or _regular_layer_types(text, len(spec.layers))
    if "full_attention" not in kinds:
        raise text.error("layer_types", "has no full_attention layer, which is not supported")
    layers = tuple(replace(layer, mixer=mixers[kind]) for layer, kind in zip(spec.layers, kinds, strict=True))
    drafts = text.integer("mtp_num_hidden_layers", 0, least=0) > 0
    mtp = Mtp(spec.embedding, layers[kinds.index("full_attention")]) if drafts else None
    return replace(spec, layers=layers, mtp=mtp)


def hybrid_origins(spec: ModelSpec) -> dict[str, Origin]:
    origins = decoder_origins(spec) | {name: Origin(module) for name, module in _MTP_MODULES.items()}
    for name, _ in spec.norms():
        if name in origins:  # all but DeltaNet's own
            origins[name] = replace(origins[name], convert=_plus_one)
    for name, module, layer in stored_layers(spec):
        mixer = layer.mixer
        own = _attention_origins(mixer, module) if isinstance(mixer, Attention) else _delta_net_origins(mixer, module)
        origins |= {f"{name}.{mixer.NAME}.{part}": origin for part, origin in own.items()}
    return origins


def _regular_layer_types(text: Fields, count: int) -> list[str]:
    interval = text.integer("full_attention_interval", 4)
    return ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]


def _delta_net(text: Fields, stored: Projection) -> DeltaNet:
    def head_size(key: str) -> int:
        size = text.integer(key, 128)
        if size % COLUMN_MULTIPLE or size > LARGEST_DELTA_NET_HEAD:
            raise text.unsupported(key, f"multiples of {COLUMN_MULTIPLE} up to {LARGEST_DELTA_NET_HEAD}")
        return size

    key_heads = text.integer("linear_num_key_heads", 16)
    value_heads = text.integer("linear_num_value_heads", 32, most=1024)
    if value_heads % key_heads:
        raise text.error("linear_num_key_heads", f"is {key_heads}, which does not divide the {value_heads} value heads")
    if text.integer("linear_conv_kernel_dim", TAPS) != TAPS:
        raise text.unsupported("linear_conv_kernel_dim", str(TAPS))
    key_dim, value_dim = head_size("linear_key_head_dim"), head_size("linear_value_head_dim")
    return DeltaNet(key_heads, value_heads, key_dim, value_dim, **dict.fromkeys(DeltaNet.MATRICES, stored))


def _attention_origins(mixer: Attention, layer: str) -> dict[str, Origin]:
    """For each head, q_proj has its query and then its gate."""
    rows = np.arange(2 * mixer.heads * mixer.head_dim).reshape(mixer.heads, 2, mixer.head_dim)
    part = partial(Origin, f"{layer}.self_attn.q_proj", rows.size)
    return {"q": part(rows[:, 0].ravel()), "gate": part(rows[:, 1].ravel())}


def _delta_net_origins(mixer: DeltaNet, layer: str) -> dict[str, Origin]:
    module, keys = f"{layer}.linear_attn", mixer.key_heads * mixer.key_dim
    qkv = zip("qkv", np.split(np.arange(mixer.channels), [keys, 2 * keys]), strict=True)
    return {name: Origin(f"{module}.in_proj_qkv", mixer.channels, rows) for name, rows in qkv} | {
        "gate": Origin(f"{module}.in_proj_z"),
        "beta": Origin(f"{module}.in_proj_b"),
        "decay": Origin(f"{module}.in_proj_a"),
        "o": Origin(f"{module}.out_proj"),
        "norm": Origin(f"{module}.norm"),
        "convolution": Origin(f"{module}.conv1d", stored_shape=(mixer.channels, 1, TAPS), convert=_by_tap),
        "log_rate": Origin(module, parameter="A_log"),
        "step_bias": Origin(module, parameter="dt_bias"),
    }


def _plus_one(weight: Array) -> Array:
    """These norms multiply by 1 + weight."""
    return weight + 1


def _by_tap(weight: Array) -> Array:
    return weight[:, 0].T.copy()


QWEN3_5 = Family(
    "Qwen3_5ForConditionalGeneration",
    "qwen3_5",
    lambda config: describe_hybrid(text_config(config)),
    hybrid_origins,
    text_only=("Qwen3_5ForCausalLM", "qwen3_5_text"),
    nesting=("model.", "model.language_model."),
    tower=qwen_tower.describe_tower,
    tower_place=qwen_tower.PLACE,
    mtp_place=Place(("mtp.",), roots=("", "model.")),
)
