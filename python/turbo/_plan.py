"""Makes the memory plan and puts it in words, for the engine and for `turbo plan` alike."""

import logging
import os
from typing import TYPE_CHECKING

from turbo import _core
from turbo._cards import GIB, MIB
from turbo._device import Part, Room
from turbo._fields import INT_MAX, byte_count
from turbo.config import EngineConfig
from turbo.errors import ModelError

if TYPE_CHECKING:
    from turbo.convert.model import Model
    from turbo.convert.spec import ModelSpec

logger = logging.getLogger(__name__)

_PLANNED_SETTINGS = (
    *("session_len", "max_batch_size", "max_prefill_token_num", "max_image_tokens"),
    *("cache_max_entry_count", "cache_tokens", "speculative_num_draft_tokens"),
)
_TYPICAL_REQUEST = 8000  # tokens
_BAR_WIDTH = 20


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

    def to_core(each: "ModelSpec") -> _core.ModelSpec:
        return each.to_core(each.vocabulary, config.session_len)  # no size depends on the tokenizer

    arguments = to_core(spec), _settings(model, config, room.threads), room.description
    plan = _core.make_plan(*arguments)
    if plan.fits:
        return plan
    smaller = [(f"--quantize {mode}", to_core(each)) for mode, each in model.smaller_specs(spec).items()]
    return _core.make_plan(*arguments, smaller) if smaller else plan


def _settings(model: "Model", config: EngineConfig, threads: int) -> _core.Settings:
    settings = _core.Settings()
    for name in _PLANNED_SETTINGS:
        setattr(settings, name, getattr(config, name))
    if model.images and not model.images.tile:
        settings.model_image_tokens = min(max(model.images.most // model.images.token_side**2, 1), INT_MAX)
    settings.gpu_memory = None if config.gpu_memory is None else byte_count(config.gpu_memory)
    settings.kv_bits = int(config.quant_policy) or 16
    settings.speculative = getattr(_core.DraftSource, config.speculative or "none")
    settings.tp = config.tp
    settings.threads = threads
    settings.prefix_caching = config.enable_prefix_caching
    settings.graphs = config.cuda_graphs
    settings.overlap = bool(config.async_)
    settings.step_timeout = config.step_timeout
    return settings


def cache_limit(plan: _core.Plan, config: EngineConfig) -> str | None:
    """The given setting, if there is one, that makes the cache no larger than a session."""
    if plan.cache_bytes - plan.state_bytes_per_sequence > plan.session_len * plan.kv_bytes_per_token:
        return None
    given = (name for name in ("cache_tokens", "cache_max_entry_count") if getattr(config, name))
    return next((f"{name}={getattr(config, name)}" for name in given), None)


def log_plan(plan: _core.Plan, config: EngineConfig, room: Room) -> None:
    logger.info("%s", table(plan, room))
    for note in plan.notes:
        # A session that is as long as the cache that was asked for is no news.
        expected = note.startswith("session_len was lowered") and cache_limit(plan, config)
        logger.log(logging.INFO if expected else logging.WARNING, "%s", note)


def table(plan: _core.Plan, room: Room) -> str:
    card = room.description.kind == _core.BackendKind.cuda
    parts = [*room.held, *_parts(plan, card)]
    needed = sum(part.bytes for part in parts)
    if plan.device_bytes < room.total_bytes - sum(part.bytes for part in room.held):
        limit = f"gpu_memory allows turbo {_size(plan.device_bytes)}"
    else:
        limit = ""
    ranks = f", for each of {plan.tp} ranks" if plan.tp > 1 else ""
    lines = [f"Memory plan on {room.description.name} ({_size(room.total_bytes)}){ranks}"]
    for name, size, remark in parts:
        bar = "#" * round(_BAR_WIDTH * size / max(room.total_bytes, needed))
        lines.append(f"  {name:<16}{_size(size):>11}  {bar:<{_BAR_WIDTH}}  {remark}")
    lines.append(f"  {'Total':<16}{_size(needed):>11}  {'':<{_BAR_WIDTH}}  {limit}")

    host = []
    if plan.host_embedding_bytes:
        host.append(f"{_size(plan.tp * plan.host_embedding_bytes)} pinned for the input embedding")
    if card:
        host.append(f"{_size(plan.staging_bytes)} pinned for steps")
    lines.append(f"Host memory: {', '.join([*host, f'about {_size(plan.loading_bytes)} more while loading'])}")
    if plan.fits:
        lines.append(f"Longest context: {plan.session_len:,} tokens")
        lines.append(f"Requests of {_TYPICAL_REQUEST:,} tokens at once: {plan.requests_at_once(_TYPICAL_REQUEST)}")
    else:
        lines.append("It does not fit: this is the smallest plan that the settings allow.")
    return "\n".join(line.rstrip() for line in lines)


def _parts(plan: _core.Plan, card: bool) -> list[Part]:
    tokens = max(plan.cache_bytes - plan.state_bytes_per_sequence, 0) // plan.kv_bytes_per_token
    cache = f"{tokens:,} tokens at {_size(plan.kv_bytes_per_token)} ({plan.kv_bits}-bit KV)"
    if plan.state_bytes_per_sequence:
        cache += f", and a state of {_size(plan.state_bytes_per_sequence)} a request"
    steps = f"{plan.prefill_chunk:,} prompt tokens a step, and logits for a batch of {plan.max_batch_size:,}"
    if plan.most_drafts:
        steps += f" (drafts: {plan.most_drafts})"
    weights = plan.weights_bytes - plan.encoder_weights_bytes - plan.mtp_weights_bytes
    workspace = plan.workspace_bytes - plan.encoder_workspace_bytes + (0 if card else plan.staging_bytes)
    encoder = f"{_size(plan.encoder_weights_bytes)} of weights, and room for {plan.max_tile_tokens:,} tokens a tile"
    parts = [
        Part("Weights", weights, "without the input embedding" if plan.host_embedding_bytes else ""),
        Part("MTP head", plan.mtp_weights_bytes, "its weights, and any 4-bit copy of the output head"),
        Part("Workspace", workspace, steps),
        Part("Vision encoder", plan.encoder_weights_bytes + plan.encoder_workspace_bytes, encoder),
        Part("Cache", plan.cache_bytes, cache),
        Part("CUDA graphs", plan.driver_bytes, "estimate, with what else the driver takes later"),
        Part("Margin", plan.margin_bytes - plan.driver_bytes, "left free"),
    ]
    return [part for part in parts if part.bytes]


def _size(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:,.2f} GiB"
    if count >= 100 * MIB:
        return f"{count / MIB:,.0f} MiB"
    return f"{count / MIB:.3g} MiB" if count >= MIB else f"{count / 1024:.4g} KiB"
