"""The sampling that a model's generation_config.json recommends."""

import logging
from collections.abc import Mapping
from typing import Any

from turbo.config import GenerationConfig
from turbo.errors import RequestError

SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
TUNING = {**SAMPLING, "repetition_penalty": float}

_log = logging.getLogger(__name__)


def recommended_sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its values that tune the sampler, as fields of GenerationConfig."""
    fields = {}
    for name, kind in TUNING.items():
        value: Any = values.get(name)
        if value is None:
            continue
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if name == "top_k" and value == -1:  # how other engines say "all"
            value = 0
        try:
            fields[name] = getattr(GenerationConfig(**{name: value}), name)
        except RequestError as problem:
            _log.warning("generation_config.json's %s is ignored: %s", name, problem)
    return fields
