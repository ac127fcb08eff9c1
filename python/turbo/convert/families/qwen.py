"""Qwen2 and 2.5, which bias their queries, keys and values, and Qwen3, which normalises queries and keys."""

from turbo.convert.families.decoder import Family, decoder_origins, describe_decoder, read_window
from turbo.convert.fields import Fields
from turbo.convert.spec import ModelSpec


def _window(config: Fields) -> int:
    return read_window(config) if config.flag("use_sliding_window", False) else 0


def _full_layers(config: Fields) -> int:
    return config.integer("max_window_layers", 28, least=0)


def _describe_qwen2(config: Fields) -> ModelSpec:
    return describe_decoder(config, biases=["q", "k", "v"], window=_window(config), full_layers=_full_layers(config))


def _describe_qwen3(config: Fields) -> ModelSpec:
    return describe_decoder(
        config,
        biases=["q", "k", "v", "o"] if config.flag("attention_bias", False) else [],
        qk_norm=True,
        window=_window(config),
        full_layers=_full_layers(config),
        default_head_dim=128,
    )


QWEN2 = Family("Qwen2ForCausalLM", "qwen2", _describe_qwen2, decoder_origins)
QWEN3 = Family("Qwen3ForCausalLM", "qwen3", _describe_qwen3, decoder_origins)
