"""The chat templates that LMDeploy has by name for InternVL2, 2.5 and 3."""

import dataclasses
import logging
from typing import Any

from turbo.config import ChatTemplateConfig
from turbo.convert.images import MARKS
from turbo.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_START, _END = "<|im_start|>", "<|im_end|>"


def _chat_ml(meta_instruction: str, gap: str = "\n") -> dict[str, Any]:
    return {
        **{role: f"{_START}{role}\n" for role in ("system", "user", "assistant")},
        **dict.fromkeys(("eosys", "eoh", "eotool"), _END + gap),
        "tool": f"{_START}environment\n",
        "eoa": _END,
        "separator": gap,
        "meta_instruction": meta_instruction,
        "stop_words": [_START, _END],
    }


# Each with the system prompt that its models were trained with.
_TEMPLATES = {
    "internvl-internlm2": _chat_ml("You are an AI assistant whose name is InternLM (书生·浦语)."),
    "internvl2-internlm2": _chat_ml(
        "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。",
        gap="",
    ),
    "internvl2_5": _chat_ml(
        "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
    ),
}


def with_named_parts(config: ChatTemplateConfig, tokenizer: Tokenizer) -> ChatTemplateConfig:
    """Fills in what a config leaves out. To a model that is no InternVL, the name is only a label."""
    if not config.model_name or tokenizer.find(MARKS["internvl"][0]) is None:
        return config
    named = _TEMPLATES.get(config.model_name.strip().lower(), {})
    if not named and config.user is None:
        known = ", ".join(_TEMPLATES)
        logger.warning("the chat template %r is none of %s, so the model's own is used", config.model_name, known)
    return dataclasses.replace(config, **{name: part for name, part in named.items() if getattr(config, name) is None})
