"""The model families. Each says how to read its config.json, and where its checkpoints keep each tensor."""

from turbo.convert.families.decoder import Family
from turbo.convert.families.internlm2 import INTERNLM2
from turbo.convert.families.llama import LLAMA
from turbo.convert.families.mistral import MISTRAL
from turbo.convert.families.qwen import QWEN2, QWEN3
from turbo.convert.families.qwen_hybrid import QWEN3_5
from turbo.convert.families.qwen_hybrid_moe import QWEN3_5_MOE
from turbo.convert.families.qwen_moe import QWEN3_MOE
from turbo.convert.fields import Fields
from turbo.errors import ModelError

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, INTERNLM2)


def find_family(config: Fields) -> Family:
    """A config may leave out `architectures` or `model_type`, but those that it gives must agree."""
    architectures, model_type = config.texts("architectures"), config.text("model_type", "")
    if not architectures and not model_type:
        raise config.error("architectures", "is missing, and so is model_type")
    for family in FAMILIES:
        text_architecture, text_type = family.text_only or (family.architecture, family.model_type)
        named = any(name.lower() in (family.architecture.lower(), text_architecture.lower()) for name in architectures)
        if (named or not architectures) and model_type in ("", family.model_type, text_type):
            return family
    found = " ".join([*architectures, f"(model_type {model_type})"] if model_type else architectures)
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise ModelError(f"{config.file}: the architecture {found} is not supported (turbo runs {supported})")
