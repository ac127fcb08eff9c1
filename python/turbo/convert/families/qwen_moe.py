"""Qwen3-MoE, and the layers of experts that it has in common with Qwen3.5-MoE."""

from dataclasses import replace

from turbo.convert.families.decoder import (
    Family,
    Origin,
    Stack,
    decoder_origins,
    describe_decoder,
    read_window,
    stored_layers,
)
from turbo.convert.fields import Fields
from turbo.convert.projection import Projection
from turbo.convert.spec import MOST_EXPERTS, Experts, FeedForward, ModelSpec


def describe_experts(config: Fields, stored: Projection, normalize: bool, shared: FeedForward | None) -> Experts:
    count = config.integer(_count_key(config), most=MOST_EXPERTS)
    return Experts(
        count=count,
        chosen=config.integer("num_experts_per_tok", most=count),
        width=config.integer("moe_intermediate_size"),
        normalize=normalize,
        router=stored,
        gate_up=stored,
        down=stored,
        shared=shared,
        shared_gate=stored,
    )


def expert_origins(spec: ModelSpec) -> dict[str, Origin]:
    origins = {}
    for layer_name, layer_module, layer in stored_layers(spec):
        experts, name, module = layer.feed_forward, f"{layer_name}.feed_forward", f"{layer_module}.mlp"
        if not isinstance(experts, Experts):
            continue
        origins[f"{name}.router"] = Origin(f"{module}.gate")
        origins[f"{name}.shared_gate"] = Origin(f"{module}.shared_expert_gate")
        gate_up = Stack(f"{module}.experts.gate_up_proj", (experts.count, 2 * experts.width, spec.hidden))
        down = Stack(f"{module}.experts.down_proj", (experts.count, spec.hidden, experts.width))
        for part, stack, first_row in (("gate", gate_up, 0), ("up", gate_up, experts.width), ("down", down, 0)):
            origins[f"{name}.shared.{part}"] = Origin(f"{module}.shared_expert.{part}_proj")
            for expert in range(experts.count):
                origins[f"{name}.experts.{part}.{expert}"] = Origin(
                    f"{module}.experts.{expert}.{part}_proj", stack=stack, stack_row=expert * stack.shape[1] + first_row
                )
    return origins


def _count_key(config: Fields) -> str:
    return "num_local_experts" if "num_local_experts" in config else "num_experts"  # transformers 5 writes the first


def _describe(config: Fields) -> ModelSpec:
    spec = describe_decoder(
        config,
        biases=["q", "k", "v", "o"] if config.flag("attention_bias", False) else [],
        qk_norm=True,
        window=read_window(config) if config.flag("use_sliding_window", False) else 0,
    )
    if config.integer(_count_key(config), least=0) == 0:
        return spec
    experts = describe_experts(config, spec.embedding, config.flag("norm_topk_prob", False), None)
    step, dense = config.integer("decoder_sparse_step", 1), config.integers("mlp_only_layers")
    layers = tuple(
        layer if index in dense or (index + 1) % step else replace(layer, feed_forward=experts)
        for index, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers)


QWEN3_MOE = Family(
    "Qwen3MoeForCausalLM", "qwen3_moe", _describe, lambda spec: decoder_origins(spec) | expert_origins(spec)
)
