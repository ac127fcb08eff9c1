"""Teaches transformers the config of InternVL's original layout, for which peers would run a checkpoint's own code."""

from typing import Any

from transformers import AutoConfig, LlamaConfig, PretrainedConfig


class InternLM2Config(LlamaConfig):
    model_type = "internlm2"


class InternVisionConfig(PretrainedConfig):
    model_type = "intern_vit_6b"


class InternVLChatConfig(PretrainedConfig):
    model_type = "internvl_chat"
    sub_configs = {"llm_config": InternLM2Config, "vision_config": InternVisionConfig}  # noqa: RUF012

    def __init__(self, **fields: Any) -> None:
        for key, kind in self.sub_configs.items():
            setattr(self, key, kind(**fields.pop(key, {})))
        super().__init__(**fields)


def register_internvl() -> None:
    AutoConfig.register(InternVLChatConfig.model_type, InternVLChatConfig)
