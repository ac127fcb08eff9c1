"""Tiny Qwen3.5 checkpoints, with DeltaNet in three layers of four."""

import numpy as np
from support.checkpoints import ABSENT, Checkpoint, Quantization, default_config, random_weights, save_checkpoint

QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_theta": ABSENT,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}

# As Qwen3.6-27B-AWQ has them.
PARTLY = ("lm_head", "in_proj_a", "in_proj_b", "q_proj", "k_proj", "v_proj", "layers.0.", "visual", "mtp")
PARTLY_AWQ = Quantization("awq", dense=PARTLY)


def write_hybrid(folder, *, dtype="float16", nested=True, quantization=None, scale=None, edit=None, **config):
    """`nested` puts the text model beside a vision model, and a head for drafts, that hold only NaN.

    `config` overrides the text model's fields, and `edit(weights, config)` returns other weights.
    """
    config = default_config("qwen3", dtype) | QWEN3_5 | config
    config = {key: value for key, value in config.items() if value is not ABSENT}
    weights = _random_weights(config, np.random.default_rng(0))
    weights = edit(weights, config) if edit else weights
    weights = {name: (value * (scale or {}).get(name, 1)).astype(dtype) for name, value in weights.items()}
    if not nested:
        return Checkpoint(folder, config, save_checkpoint(folder, config, weights, quantization))

    outer = {
        "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": {key: config[key] for key in config if key not in ("architectures", "tie_word_embeddings")},
        "vision_config": {},
    }
    stored = {name.replace("model.", "model.language_model."): value for name, value in weights.items()}
    unread = ["model.visual.merger.norm.weight", "model.language_model.visual.merger.norm.bias", "mtp.fc.weight"]
    others = dict.fromkeys(unread, np.full(8, np.nan, dtype))
    meant = save_checkpoint(folder, outer, others | stored, quantization)
    return Checkpoint(folder, config, {name.replace("language_model.", ""): meant[name] for name in stored})


def round_delta_net_inputs(oracle):
    """Has transformers round the input and the outputs of DeltaNet's first projections to fp16, as a card does.

    A bound that counts roundings assumes that none is magnified, but these can be. A first token reads out
    (q . k) beta v. Where q and k are nearly orthogonal, that is below the norm's epsilon, so the norm passes on the
    relative error of a sum that has cancelled. These roundings alone move one such cosine, of 0.0097, by 1%, and with
    it transformers' own logits by 0.0037.

    Only in the first layer, and with dense projections, do the card and the oracle round the very same numbers.
    """
    for name, module in oracle.named_modules():
        if ".layers.0.linear_attn.in_proj" in name:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, __, output: output.half().float())


def _random_weights(config, rng):
    """Qwen3's, with their norms less 1, a gate beside each query, and DeltaNet where it belongs."""
    weights = random_weights(config | {"model_type": "qwen3"}, rng)
    weights = {name: value - 1 if name.endswith("norm.weight") else value for name, value in weights.items()}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        if _attends(config, index):
            for name in [name for name in weights if name.startswith(f"{layer}.self_attn.q_proj.")]:
                weights[name] = np.concatenate([weights[name], rng.permutation(weights[name])])
        else:
            weights = {name: value for name, value in weights.items() if not name.startswith(f"{layer}.self_attn.")}
            weights |= {f"{layer}.linear_attn.{name}": value for name, value in _delta_net(config, rng).items()}
    return weights


def _attends(config, index):
    if "layer_types" in config:
        return config["layer_types"][index] == "full_attention"
    return (index + 1) % config["full_attention_interval"] == 0


def _delta_net(config, rng):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    shapes = {f"in_proj_{part}": (rows, hidden) for part, rows in (("qkv", channels), ("z", values))}
    shapes |= {"in_proj_b": (heads, hidden), "in_proj_a": (heads, hidden), "out_proj": (hidden, values)}
    return {f"{name}.weight": rng.standard_normal(shape) / shape[1] ** 0.5 for name, shape in shapes.items()} | {
        "conv1d.weight": rng.standard_normal((channels, 1, 4)) / 2,
        "A_log": rng.uniform(-5, -1, heads),  # memories of a few tokens to a few hundred
        "dt_bias": rng.uniform(-1, 1, heads),
        "norm.weight": rng.uniform(0.6, 1.4, config["linear_value_head_dim"]),
    }
