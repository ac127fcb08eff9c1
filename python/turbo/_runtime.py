"""A loaded model: how it starts, and how it ends."""

import dataclasses
import logging
import os
import threading
import weakref

from turbo import _core
from turbo._device import Device, open_device
from turbo._guide import Guide, Guides
from turbo._plan import cache_limit, log_plan, make_plan, open_configured
from turbo.config import ChatTemplateConfig, EngineConfig
from turbo.errors import Error, ModelError, OutOfMemoryError
from turbo.text.masks import Lexicon
from turbo.text.prompt import PromptEncoder
from turbo.text.tokenizer import Tokenizer
from turbo.vl.album import Intake

logger = logging.getLogger(__name__)


class _MaybeTheTowerError(ModelError):
    """The weights of a model whose vision tower is optional would not load."""


class Runtime:
    """An Engine and its open streams share this. The device is freed when the last of them goes, or at exit."""

    def __init__(self, name: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        self._pid = os.getpid()
        self._lexicon: Lexicon | None = None
        self._lexicon_lock = threading.Lock()
        try:
            self._start(name, config, template)
            fault = None
        except _MaybeTheTowerError as problem:
            fault = str(problem)  # and no more of it, so that what was loaded is freed
        if fault:
            self._start(name, dataclasses.replace(config, language_model_only=True), template)
            logger.warning("the vision tower is left out, so the model takes no images: %s", fault)
        self._guides = Guides(self._engine)
        self._finalizer = weakref.finalize(self, _close, self._guides, self._engine)

    def _start(self, name: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        self._device: Device | None = open_device(config)
        try:
            self._load(name, config, template)
        finally:
            # No local names the back end, so a failure's traceback cannot keep it open.
            self._device = None

    def _load(self, name: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        assert self._device
        room, self.backend_name = self._device.room, self._device.name
        model = open_configured(name, config)
        self.tokenizer = Tokenizer(model.folder)
        self.prompts = PromptEncoder(
            model.folder,
            self.tokenizer,
            template,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            images=model.images,
        )
        ends = (*model.end_token_ids, *map(self.tokenizer.find, model.end_tokens), self.tokenizer.eos_id)
        self.end_token_ids = {token for token in ends if token is not None}
        self.generation_defaults = model.generation_defaults

        # A model that cannot fit is refused before its weights are downloaded.
        estimate = model.estimated_spec()
        self.vocabulary = estimate.vocabulary
        self.token_limit = min(self.tokenizer.token_limit, self.vocabulary)
        plan = make_plan(model, estimate, config, room)
        if not plan.fits and not model.stored_spec():
            raise OutOfMemoryError(plan.refusal)

        with model.weights() as weights:
            self.plan = make_plan(model, weights.spec, config, room)
            if not self.plan.fits:
                raise OutOfMemoryError(self.plan.refusal)
            self.spec = weights.spec if self.plan.max_tile_tokens else dataclasses.replace(weights.spec, vision=None)
            self.cache_limit = cache_limit(self.plan, config)
            self.intake = Intake.planned(config, model.images if self.spec.vision else None, self.plan)
            log_plan(self.plan, config, room)
            spec = self.spec.to_core(self.token_limit, config.session_len)
            try:
                self._engine = _core.Engine(spec, self.plan, self._device.backend, weights.read)
            except ModelError as problem:  # a tensor's values are checked only as it is read
                if self.spec.vision and model.optional_tower:
                    raise _MaybeTheTowerError(str(problem)) from None
                raise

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
