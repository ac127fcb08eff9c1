"""The sampling that a model's generation_config.json recommends."""

import contextlib
from collections.abc import Mapping
from typing import Any

from turbo.config import GenerationConfig
from turbo.errors import RequestError

SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
TUNING = {**SAMPLING, "repetition_penalty": float}


def recommended_sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its values that tune the sampler, as fields of GenerationConfig."""
    fields = {}
    for name in TUNING.keys() & values.keys():
        with contextlib.suppress(RequestError):  # such as top_k=-1, which other engines take
            fields[name] = getattr(GenerationConfig(**{name: values[name]}), name)
    return fields
