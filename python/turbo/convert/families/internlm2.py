"""InternLM2 and 2.5: Llama under other names, with queries, keys and values in one matrix."""

import numpy as np

from turbo.convert.families.decoder import Family, Origin, describe_decoder
from turbo.convert.fields import Fields
from turbo.convert.spec import Attention, ModelSpec

_LAYER_MODULES = {
    "mixer_norm": "attention_norm",
    "attention.o": "attention.wo",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.gate": "feed_forward.w1",
    "feed_forward.up": "feed_forward.w3",
    "feed_forward.down": "feed_forward.w2",
}


def _describe(config: Fields) -> ModelSpec:
    return describe_decoder(config, biases=["q", "k", "v", "o"] if config.flag("bias", True) else [])


def _origins(spec: ModelSpec) -> dict[str, Origin]:
    origins = {"embedding": Origin("model.tok_embeddings"), "norm": Origin("model.norm"), "head": Origin("output")}
    for index, layer in enumerate(spec.layers):
        for name, module in _LAYER_MODULES.items():
            origins[f"layers.{index}.{name}"] = Origin(f"model.layers.{index}.{module}")
        # For each KV head, wqkv has its query heads, then its key, then its value.
        mixer, fused = layer.mixer, f"model.layers.{index}.attention.wqkv"
        assert isinstance(mixer, Attention)
        rows = np.arange((mixer.heads + 2 * mixer.kv_heads) * mixer.head_dim).reshape(
            mixer.kv_heads, -1, mixer.head_dim
        )
        for name, own in (("q", rows[:, :-2]), ("k", rows[:, -2]), ("v", rows[:, -1])):
            origins[f"layers.{index}.attention.{name}"] = Origin(fused, rows.size, own.ravel())
    return origins


INTERNLM2 = Family("InternLM2ForCausalLM", "internlm2", _describe, _origins)
