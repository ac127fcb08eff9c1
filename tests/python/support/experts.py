"""Tiny checkpoints with mixtures of experts, and prompts on which rounding cannot change their routing."""

import numpy as np
import pytest
from support.checkpoints import TOKENS, Checkpoint, Quantization, default_config, random_weights, save_checkpoint
from support.hybrids import write_hybrid

QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}

QWEN3_5_MOE = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}

# Between the last chosen score and the next. Scores spread by 1, so fp16 moves them by some 0.001.
MARGIN = 0.02


def quantized(layout, group=32, dense=("mlp.gate", "shared_expert_gate"), **options):
    return Quantization(layout, group, dense=("lm_head", *dense), **options)


def write_experts(folder, *, dtype="float16", stacked=False, scale=None, storage=None, quantization=None, **config):
    """`stacked` stores a layer's experts in two tensors. `storage` holds more arguments of save_checkpoint."""
    config = default_config("qwen3", dtype) | QWEN3_MOE | config
    weights = random_weights(config | {"model_type": "qwen3"}, np.random.default_rng(0))
    for index in range(config["num_hidden_layers"]):
        if index not in config.get("mlp_only_layers", ()) and (index + 1) % config.get("decoder_sparse_step", 1) == 0:
            weights = _with_experts(weights, f"model.layers.{index}.mlp", config, np.random.default_rng(1 + index))
    weights = {name: (value * (scale or {}).get(name, 1)).astype(dtype) for name, value in weights.items()}
    meant = save_checkpoint(folder, config, fused(weights) if stacked else weights, quantization, **storage or {})
    return Checkpoint(folder, config, fused(meant))


def write_hybrid_experts(folder, *, stacked=False, edit=None, **options):
    def add_experts(weights, config):
        del config["intermediate_size"]
        for index in range(config["num_hidden_layers"]):
            weights = _with_experts(weights, f"model.layers.{index}.mlp", config, np.random.default_rng(1 + index))
        weights = edit(weights, config) if edit else weights
        return fused(weights) if stacked else weights

    checkpoint = write_hybrid(folder, edit=add_experts, **QWEN3_5_MOE | options)
    return Checkpoint(folder, checkpoint.config, fused(checkpoint.weights))


def _with_experts(weights, mlp, config, rng):
    """The weights, with experts in place of one dense block."""
    hidden, count = config["hidden_size"], config["num_experts"]
    widths = {f"experts.{expert}": config["moe_intermediate_size"] for expert in range(count)}
    shapes = {"gate": (count, hidden)}
    if "shared_expert_intermediate_size" in config:
        widths["shared_expert"], shapes["shared_expert_gate"] = config["shared_expert_intermediate_size"], (1, hidden)
    for block, width in widths.items():
        shapes |= {f"{block}.{part}_proj": (width, hidden) for part in ("gate", "up")}
        shapes[f"{block}.down_proj"] = (hidden, width)
    return {name: value for name, value in weights.items() if not name.startswith(f"{mlp}.")} | {
        f"{mlp}.{name}.weight": rng.standard_normal(shape, np.float32) / shape[1] ** 0.5
        for name, shape in shapes.items()
    }


def fused(weights):
    """As transformers holds them."""
    held = {name: value for name, value in weights.items() if not (".experts." in name and name.endswith(".weight"))}
    for experts in {name.split(".0.down_proj")[0] for name in weights if ".experts.0.down_proj" in name}:
        count = sum(name.startswith(f"{experts}.") for name in weights) // 3
        gate, up, down = (
            np.stack([weights[f"{experts}.{expert}.{part}_proj.weight"] for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        held |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    return held


def clear_cut(oracle, length):
    """Token ids whose every choice of experts is made by MARGIN or more, and the oracle's logits for them."""
    torch, rng, margins = pytest.importorskip("torch"), np.random.default_rng(0), []

    def note_margins(router, _, outputs):
        scores = outputs[0].sort(descending=True).values
        margins.append((scores[:, router.top_k - 1] - scores[:, router.top_k]).numpy())

    oracle.set_experts_implementation("eager")  # the default takes only aligned widths
    for name, module in oracle.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(note_margins)
    ids = rng.integers(TOKENS, size=length)
    for _ in range(10 * length):
        margins.clear()
        logits = oracle(torch.from_numpy(ids)[None]).logits[0].numpy()
        close = np.min(margins, 0) < MARGIN
        if not close.any():
            return ids.tolist(), logits
        ids[close] = rng.integers(TOKENS, size=close.sum())
    raise AssertionError("no prompt keeps the margin")
