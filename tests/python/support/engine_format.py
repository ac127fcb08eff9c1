"""Reads the engine format as docs/format.md describes it."""

import ml_dtypes
import numpy as np

from turbo.convert.model import open_model

_LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "norm": "model.norm",
    "mixer_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    **{f"attention.{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    **{f"feed_forward.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"feed_forward.shared.{part}": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "feed_forward.router": "mlp.gate",
    "feed_forward.shared_gate": "mlp.shared_expert_gate",
}


def load(model, **options):
    """A model's spec, and every one of its tensors."""
    with open_model(model, **options).weights() as weights:
        arrays = {name: weights.read(name) for name in weights.tensors}
    for name, array in arrays.items():
        declared = weights.tensors[name]
        assert (array.shape, array.dtype.name, array.flags.c_contiguous) == (declared.shape, declared.dtype, True), name
    return weights.spec, arrays


def meant_weights(spec, arrays):
    """The float32 values that the tensors stand for, under the names of transformers' Llama."""
    weights = {f"{_llama_name(name)}.weight": arrays[f"{name}.weight"] for name, _ in spec.norms()}
    for slot in spec.slots():
        weights[f"{_llama_name(slot.name)}.weight"] = _matrix(slot, arrays)
        if slot.projection.bias:
            weights[f"{_llama_name(slot.name)}.bias"] = arrays[f"{slot.name}.bias"]
    return {name: value.astype(np.float32) for name, value in weights.items()}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].dtype == value.dtype, name
        assert np.array_equal(found[name], value), name


def _matrix(slot, arrays):
    stored, weight = slot.projection, arrays[f"{slot.name}.weight"]
    if stored.bits == 4:
        weight = np.stack([weight & 15, weight >> 4], -1).reshape(slot.rows, -1)
    if stored.bits:
        zeros = arrays[f"{slot.name}.zeros"].repeat(stored.group, 1) if stored.zeros else 1 << stored.bits - 1
        if stored.fp8:
            weight, zeros = weight.view(ml_dtypes.float8_e4m3fn), 0
        scales = arrays[f"{slot.name}.scales"].astype(np.float32).repeat(stored.group, 1)
        weight = (weight.astype(np.float32) - zeros) * scales
    if stored.column_order:
        weight = weight[:, np.argsort(arrays[stored.column_order])]
    return weight


def _llama_name(name):
    if not name.startswith("layers."):
        return _LLAMA_NAMES[name]
    _, index, part = name.split(".", 2)
    if part.startswith("feed_forward.experts."):
        matrix, expert = part.split(".")[2:]
        return f"model.layers.{index}.mlp.experts.{expert}.{matrix}_proj"
    return f"model.layers.{index}.{_LLAMA_NAMES[part]}"
