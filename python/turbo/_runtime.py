"""A loaded model: how it starts, and how it ends."""

import logging
import os
import threading
import weakref

from turbo import _core
from turbo._device import Device, open_device
from turbo._fields import byte_count
from turbo._guide import Guide, Guides
from turbo.config import ChatTemplateConfig, EngineConfig
from turbo.errors import Error, ModelError, OutOfMemoryError
from turbo.text.masks import Lexicon
from turbo.text.prompt import PromptEncoder
from turbo.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PLANNED_SETTINGS = ("session_len", "max_batch_size", "max_prefill_token_num", "cache_max_entry_count", "cache_tokens")


class Runtime:
    """An Engine and its open streams share this. The device is freed when the last of them goes, or at exit."""

    def __init__(self, name: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        self._pid = os.getpid()
        self._lexicon: Lexicon | None = None
        self._lexicon_lock = threading.Lock()
        self._device: Device | None = open_device(config)
        try:
            self._load(name, config, template)
        finally:
            # No local names the back end, so a failure's traceback cannot keep it open.
            self._device = None
        self._guides = Guides(self._engine)
        self._finalizer = weakref.finalize(self, _close, self._guides, self._engine)

    def _load(self, name: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        from turbo.convert.model import open_model  # its imports would double the time of `import turbo`

        assert self._device
        settings, description = _settings(config, self._device.threads), self._device.description
        self.backend_name = self._device.name

        model = open_model(
            name,
            quantize=config.quantize,
            revision=config.revision,
            download_dir=config.download_dir,
            overrides=config.hf_overrides,
        )
        if config.model_format not in (None, model.format):
            raise ModelError(f"model_format is {config.model_format!r}, but {name} is in the {model.format!r} format")
        self.tokenizer = Tokenizer(model.folder)
        self.prompts = PromptEncoder(
            model.folder,
            self.tokenizer,
            template,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
        )
        self.end_token_ids = {token for token in (*model.end_token_ids, self.tokenizer.eos_id) if token is not None}
        self.generation_defaults = model.generation_defaults

        # A model that cannot fit is refused before its weights are downloaded.
        estimate = model.estimated_spec()
        self.vocabulary = estimate.vocabulary
        self.token_limit = min(self.tokenizer.token_limit, self.vocabulary)
        _plan(estimate.to_core(self.token_limit, config.session_len), settings, description)

        with model.weights() as weights:
            self.spec = weights.spec
            spec = self.spec.to_core(self.token_limit, config.session_len)
            self.plan = _plan(spec, settings, description)
            self.cache_limit = _cache_limit(self.plan, config)
            _log_plan(self.plan, config, self.backend_name)
            self._engine = _core.Engine(spec, self.plan, self._device.backend, weights.read)

    def lexicon(self) -> Lexicon:
        """The first guided request builds it."""
        with self._lexicon_lock:
            self._lexicon = self._lexicon or Lexicon(self.tokenizer, self.token_limit)
            return self._lexicon

    def submit(self, request: _core.Request, outbox: _core.Outbox, guide: Guide | None = None) -> int:
        self.check_open()
        return self._guides.submit(request, outbox, guide) if guide else self._engine.submit(request, outbox)

    def cancel(self, request: int) -> None:
        self._engine.cancel(request)

    def stats(self) -> _core.Stats:
        self.check_open()
        return self._engine.stats()

    def close(self) -> None:
        self._finalizer()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise Error(
                "an Engine cannot be used in a forked child, which has none of its threads: "
                "create it in the process that uses it, with multiprocessing's 'spawn' method"
            )

    def check_open(self) -> None:
        self.check_process()
        if self._finalizer.alive:
            return
        if threading.current_thread().daemon and not threading.main_thread().is_alive():
            raise SystemExit  # the interpreter's exit closed the engine; this ends the thread without a traceback
        raise Error("the engine is closed")


def _close(guides: Guides, engine: _core.Engine) -> None:
    try:
        guides.close()
    finally:
        engine.close()


def _settings(config: EngineConfig, threads: int) -> _core.Settings:
    settings = _core.Settings()
    for name in _PLANNED_SETTINGS:
        setattr(settings, name, getattr(config, name))
    settings.gpu_memory = None if config.gpu_memory is None else byte_count(config.gpu_memory)
    settings.tp = config.tp
    settings.threads = threads
    settings.prefix_caching = config.enable_prefix_caching
    settings.graphs = config.cuda_graphs
    settings.overlap = bool(config.async_)
    settings.step_timeout = config.step_timeout
    return settings


def _plan(spec: _core.ModelSpec, settings: _core.Settings, device: _core.DeviceDescription) -> _core.Plan:
    plan = _core.make_plan(spec, settings, device)
    if not plan.fits:
        raise OutOfMemoryError(plan.refusal)
    return plan


def _cache_limit(plan: _core.Plan, config: EngineConfig) -> str | None:
    """The given setting, if there is one, that makes the cache no larger than a session."""
    if plan.cache_bytes > plan.session_len * plan.kv_bytes_per_token:
        return None
    given = (name for name in ("cache_tokens", "cache_max_entry_count") if getattr(config, name))
    return next((f"{name}={getattr(config, name)}" for name in given), None)


def _log_plan(plan: _core.Plan, config: EngineConfig, backend: str) -> None:
    given = [name for name in _PLANNED_SETTINGS if getattr(config, name) is not None]
    for note in plan.notes:
        logger.log(logging.WARNING if note.startswith(tuple(given)) else logging.INFO, "%s", note)
    logger.info(
        "%s: weights %.2f GiB, workspace %.2f GiB, KV cache %.2f GiB; session_len %d, max_batch_size %d",
        backend,
        *(size / 2**30 for size in (plan.weights_bytes, plan.workspace_bytes, plan.cache_bytes)),
        plan.session_len,
        plan.max_batch_size,
    )
