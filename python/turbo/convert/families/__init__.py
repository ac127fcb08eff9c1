"""The model families. Each says how to read its config.json, and where its checkpoints keep each tensor."""

from collections.abc import Sequence
from typing import TypeVar

from turbo.convert.families.decoder import Family, Wrapper
from turbo.convert.families.idefics3 import IDEFICS3, SMOLVLM
from turbo.convert.families.internlm2 import INTERNLM2
from turbo.convert.families.internvl import INTERNVL
from turbo.convert.families.llama import LLAMA
from turbo.convert.families.mistral import MISTRAL
from turbo.convert.families.qwen import QWEN2, QWEN3
from turbo.convert.families.qwen_hybrid import QWEN3_5
from turbo.convert.families.qwen_hybrid_moe import QWEN3_5_MOE
from turbo.convert.families.qwen_moe import QWEN3_MOE
from turbo.convert.fields import Fields
from turbo.errors import ModelError

FAMILIES = (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, INTERNLM2)
WRAPPERS = (INTERNVL, IDEFICS3, SMOLVLM)

_Kind = TypeVar("_Kind", bound=Family | Wrapper)


def find_family(config: Fields) -> Family:
    kinds: tuple[Family | Wrapper, ...] = (*FAMILIES, *WRAPPERS)
    kind = _find(config, kinds)
    return kind if isinstance(kind, Family) else kind.around(_find(kind.decoder_config(config), FAMILIES))


def _find(config: Fields, kinds: Sequence[_Kind]) -> _Kind:
    """A config may leave out `architectures` or `model_type`, but those that it gives must agree."""
    architectures, model_type = config.texts("architectures"), config.text("model_type", "")
    if not architectures and not model_type:
        raise config.error("architectures", "is missing, and so is model_type")
    for kind in kinds:
        text_architecture, text_type = kind.text_only or (kind.architecture, kind.model_type)
        named = any(name.lower() in (kind.architecture.lower(), text_architecture.lower()) for name in architectures)
        if (named or not architectures) and model_type in ("", kind.model_type, text_type):
            return kind
    found = " ".join([*architectures, f"(model_type {model_type})"] if model_type else architectures)
    place = f" in {config.prefix.rstrip('.')}" if config.prefix else ""
    supported = ", ".join(kind.architecture for kind in kinds)
    raise ModelError(f"{config.file}: the architecture {found}{place} is not supported (turbo runs {supported})")
