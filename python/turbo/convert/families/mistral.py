"""Mistral: Llama with a sliding window."""

from turbo.convert.families.decoder import Family, decoder_origins, describe_decoder, read_window
from turbo.convert.fields import Fields
from turbo.convert.spec import ModelSpec


def _describe(config: Fields) -> ModelSpec:
    return describe_decoder(config, window=read_window(config))


MISTRAL = Family("MistralForCausalLM", "mistral", _describe, decoder_origins)
