"""Qwen3.5-MoE: Qwen3.5's mixers, and in every layer experts beside a shared one."""

from dataclasses import replace

from turbo.convert.families.qwen_hybrid import QWEN3_5, describe_hybrid, hybrid_origins, text_config
from turbo.convert.families.qwen_moe import describe_experts, expert_origins
from turbo.convert.fields import Fields
from turbo.convert.spec import FeedForward, ModelSpec


def _describe(config: Fields) -> ModelSpec:
    text = text_config(config)
    spec = describe_hybrid(text.overridden({"intermediate_size": text.integer("shared_expert_intermediate_size")}))
    shared = spec.layers[0].feed_forward
    assert isinstance(shared, FeedForward)
    experts = describe_experts(text, spec.embedding, normalize=True, shared=shared)
    return spec.with_layers(lambda layer: replace(layer, feed_forward=experts))


QWEN3_5_MOE = replace(
    QWEN3_5,
    architecture="Qwen3_5MoeForConditionalGeneration",
    model_type="qwen3_5_moe",
    describe=_describe,
    origins=lambda spec: hybrid_origins(spec) | expert_origins(spec),
    text_only=("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"),
)
