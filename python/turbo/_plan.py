"""Makes the memory plan, for the engine and for `turbo plan` alike."""

import contextlib
import logging
import os
from typing import TYPE_CHECKING

from turbo import _core
from turbo._fields import INT_MAX
from turbo._plan_table import table
from turbo._room import Room
from turbo.config import EngineConfig
from turbo.errors import ModelError

if TYPE_CHECKING:
    from turbo.convert.model import Model
    from turbo.convert.spec import ModelSpec

logger = logging.getLogger(__name__)

_PLANNED_SETTINGS = (
    *("session_len", "max_batch_size", "max_prefill_token_num", "max_image_tokens"),
    *("cache_max_entry_count", "cache_tokens", "speculative_num_draft_tokens", "tp", "pp", "step_timeout"),
)


def open_configured(name: str | os.PathLike[str], config: EngineConfig) -> "Model":
    from turbo.convert.model import open_model  # its imports would double the time of `import turbo`

    model = open_model(
        name,
        quantize=config.quantize,
        revision=config.revision,
        download_dir=config.download_dir,
        overrides=config.hf_overrides,
        vision=not config.language_model_only,
        mtp=config.speculative == "mtp",
    )
    if config.model_format not in (None, model.format):
        raise ModelError(f"model_format is {config.model_format!r}, but {name} is in the {model.format!r} format")
    return model


def make_plan(model: "Model", spec: "ModelSpec", config: EngineConfig, room: Room) -> _core.Plan:
    """`spec` is the model's, as far as it is known."""
    arguments = _to_core(spec, config), _settings(model, config, room.threads), room.description
    with contextlib.suppress(ModelError):  # it comes again below, with fuller advice
        if (plan := _core.make_plan(*arguments)).fits:
            return plan
    smaller = [(f"--quantize {mode}", _to_core(each, config)) for mode, each in model.smaller_specs(spec).items()]
    return _core.make_plan(*arguments, smaller)


def widest_layouts(model: "Model", spec: "ModelSpec", config: EngineConfig, room: Room) -> list[tuple[str, _core.Plan]]:
    """The flags and the plan of each other way to lay the model out on as many of the cards as can be used."""
    return _core.widest_layouts(_to_core(spec, config), _settings(model, config, room.threads), room.description)


def _to_core(spec: "ModelSpec", config: EngineConfig) -> _core.ModelSpec:
    return spec.to_core(spec.vocabulary, config.session_len)  # no size depends on the tokenizer


def _settings(model: "Model", config: EngineConfig, threads: int) -> _core.Settings:
    settings = _core.Settings()
    for name in _PLANNED_SETTINGS:
        setattr(settings, name, getattr(config, name))
    if model.images and not model.images.tile:
        settings.model_image_tokens = min(max(model.images.most // model.images.token_side**2, 1), INT_MAX)
    settings.optional_encoder = model.optional_tower and config.max_image_tokens is None
    settings.rank_memory = config._rank_memory
    settings.kv_bits = int(config.quant_policy) or 16
    settings.speculative = getattr(_core.DraftSource, config.speculative or "none")
    settings.threads = threads
    settings.prefix_caching = config.enable_prefix_caching
    settings.graphs = config.cuda_graphs
    settings.overlap = bool(config.async_)
    return settings


def cache_limit(plan: _core.Plan, config: EngineConfig) -> str | None:
    """The given setting, if there is one, that makes the cache no larger than a session."""
    if plan.cache_tokens > plan.session_len:
        return None
    given = (name for name in ("cache_tokens", "cache_max_entry_count") if getattr(config, name))
    return next((f"{name}={getattr(config, name)}" for name in given), None)


def log_plan(plan: _core.Plan, config: EngineConfig, room: Room) -> None:
    logger.info("%s", table(plan, room))
    for note in plan.notes:
        # A session that is as long as the cache that was asked for is no news.
        expected = note.startswith("session_len was lowered") and cache_limit(plan, config)
        logger.log(logging.INFO if expected else logging.WARNING, "%s", note)
