"""Llama 1 to 3, and the many models that borrow its architecture."""

from turbo.convert.families.decoder import Family, decoder_origins, describe_decoder
from turbo.convert.fields import Fields
from turbo.convert.spec import ModelSpec


def _describe(config: Fields) -> ModelSpec:
    biases = []
    if config.flag("attention_bias", False):
        biases += ["q", "k", "v", "o"]
    if config.flag("mlp_bias", False):
        biases += ["gate", "up", "down"]
    return describe_decoder(config, biases=biases, default_theta=10_000.0)  # Llama 2 is older than the field


LLAMA = Family("LlamaForCausalLM", "llama", _describe, decoder_origins)
