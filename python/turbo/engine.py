"""The engine: prompts in, replies out."""

import asyncio
import dataclasses
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from turbo._fields import checked_copy, shown
from turbo._inbox import Inbox, LoopInbox, open_outbox, wait_for
from turbo._reply import Response
from turbo._request import Job, Order, logits_request
from turbo._runtime import Runtime
from turbo.config import ChatTemplateConfig, EngineConfig, GenerationConfig
from turbo.errors import Error, RequestError
from turbo.text.chat_template import Tools
from turbo.text.prompt import Prompt, PromptOptions, TokenIds
from turbo.text.tools import ToolChoice
from turbo.vl.album import Album

_E = TypeVar("_E", bound="Engine")
GenerationConfigs = GenerationConfig | Sequence[GenerationConfig | None] | None

_WINDOW_IMAGE_BYTES = 1 << 30  # a batch's rows wait to be admitted while their predecessors hold this much


@dataclasses.dataclass(frozen=True, slots=True)
class Stats:
    backend: str  # such as "cuda sm_70" or "cpu avx2"
    running: int
    waiting: int
    pages_total: int
    pages_in_use: int  # held by requests, so 0 when idle
    pages_cached: int
    preemptions: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_tiles: int = 0  # of images; the prefix cache spares the others


class _Row(NamedTuple):
    """One prompt of a batch, not yet checked or tokenised."""

    prompt: Prompt
    config: GenerationConfig | None
    fields: Mapping[str, Any]
    options: PromptOptions
    album: Album | None = None  # from a caller that will close it, perhaps early


class Engine:
    """Runs one model. It is thread-safe, and concurrent calls share batches.

    `model` is a hub id, a Hugging Face folder or a converted folder. `fields` are EngineConfig's, laid over `config`.
    """

    def __init__(self, model: str | os.PathLike[str], config: EngineConfig | None = None, **fields: Any) -> None:
        self._start(model, checked_copy(EngineConfig, config, fields), ChatTemplateConfig())

    @classmethod
    def _with_template(
        cls: type[_E], model: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig
    ) -> _E:
        engine = cls.__new__(cls)
        engine._start(model, config, template)
        return engine

    def _start(self, model: str | os.PathLike[str], config: EngineConfig, template: ChatTemplateConfig) -> None:
        self._runtime = Runtime(model, config, template)
        self._loops: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, LoopInbox] = weakref.WeakValueDictionary()

    def stream_infer(
        self,
        prompt: Prompt,
        gen_config: GenerationConfig | None = None,
        *,
        do_preprocess: bool = True,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        **fields: Any,
    ) -> Generator[Response, None, None]:
        """Queues a request, and yields its reply in pieces. Closing or dropping the generator cancels the request.

        `prompt` is a user's turn (or plain text, with `do_preprocess=False`), OpenAI-style messages, or token ids.
        `fields` are GenerationConfig's, laid over `gen_config`. Invalid input raises RequestError here; a later failure
        ends the stream with `finish_reason="error"`.
        """
        self._runtime.check_open()
        options = PromptOptions(
            do_preprocess, tools, chat_template_kwargs, tool_choice, parallel_tool_calls, reasoning_effort
        )
        job = self._job(_Row(prompt, gen_config, fields, options))
        pieces = self._stream(job)
        next(pieces)
        return cast(Generator[Response, None, None], pieces)

    async def astream_infer(
        self,
        prompt: Prompt,
        gen_config: GenerationConfig | None = None,
        *,
        do_preprocess: bool = True,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        **fields: Any,
    ) -> AsyncGenerator[Response, None]:
        """`stream_infer` for asyncio. It queues the request, or raises RequestError, when it is first awaited."""
        self._runtime.check_open()
        options = PromptOptions(
            do_preprocess, tools, chat_template_kwargs, tool_choice, parallel_tool_calls, reasoning_effort
        )
        with Album(self._runtime.intake) as album:
            job = await asyncio.to_thread(self._job, _Row(prompt, gen_config, fields, options, album))
        loop = asyncio.get_running_loop()
        inbox = self._loops.get(loop) or self._loops.setdefault(loop, LoopInbox(self._runtime, loop))
        with inbox.submit(job):
            finished = False
            while not finished:
                await inbox.wait(job.reply)
                finished = job.reply.finish_reason is not None
                yield job.reply.take()

    def infer(
        self,
        prompts: Iterable[Prompt],
        gen_config: GenerationConfigs = None,
        *,
        do_preprocess: bool = True,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        use_tqdm: bool = False,
        **fields: Any,
    ) -> list[Response]:
        """Answers each prompt, in order. `gen_config` may be a list, with one for each.

        A bad row comes back with `finish_reason="error"`, and loses no other.
        """
        options = PromptOptions(
            do_preprocess, tools, chat_template_kwargs, tool_choice, parallel_tool_calls, reasoning_effort
        )
        rows = self._rows(prompts, gen_config, fields, options)
        with closing(self._run(rows, whole=True)) as replies:
            answers = list(tqdm(replies, total=len(rows), unit="reply") if use_tqdm else replies)
        return sorted(answers, key=lambda answer: answer.index)

    def logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """The model's logits after each token: [tokens, vocabulary]."""
        self._runtime.check_open()
        outbox = open_outbox()
        request = self._runtime.submit(logits_request(self._runtime, token_ids), outbox)
        try:
            while True:
                wait_for(outbox)
                for update in outbox.take():
                    if update.finish_reason in ("abort", "error"):
                        self._runtime.check_open()
                        raise Error(update.error)
                    if update.logits is not None:
                        return update.logits
        finally:
            self._runtime.cancel(request)

    def stats(self) -> Stats:
        now = self._runtime.stats()
        return Stats(
            backend=self._runtime.backend_name,
            running=now.running,
            waiting=now.waiting,
            pages_total=now.pages_total,
            pages_in_use=now.pages_in_use,
            pages_cached=now.pages_cached,
            preemptions=now.preemptions,
            encoded_tiles=now.encoded_tiles,
            drafted_tokens=now.drafted_tokens,
            accepted_tokens=now.accepted_tokens,
        )

    def close(self) -> None:
        """Ends open requests with `finish_reason="abort"` and frees the device. Dropping the engine does so too."""
        self._runtime.close()

    def __enter__(self: _E) -> _E:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, row: _Row, index: int = 0) -> Job:
        config = checked_copy(GenerationConfig, row.config, row.fields)
        with nullcontext(row.album) if row.album else Album(self._runtime.intake) as album:
            return Order(self._runtime, row.prompt, config, row.options, album).jobs(index)[0]

    def _stream(self, job: Job) -> Generator[Response | None, None, None]:
        """Yields None once the request is queued. A generator that has not started would never run its `finally`."""
        inbox = Inbox(self._runtime)
        try:
            inbox.submit(job)
            yield None
            while inbox:
                for reply in inbox.wait():
                    yield reply.take()
        finally:
            inbox.cancel_all()

    def _rows(
        self, prompts: Iterable[Prompt], configs: GenerationConfigs, fields: Mapping[str, Any], options: PromptOptions
    ) -> list[_Row]:
        """Raises for what is wrong with the call as a whole, and leaves what is wrong with a row to that row."""
        self._runtime.check_open()
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise RequestError(f"prompts must be a list of prompts, not {shown(prompts)}")
        prompts = list(prompts)
        if not isinstance(configs, Sequence):
            shared = checked_copy(GenerationConfig, configs, fields)
            return [_Row(prompt, shared, {}, options) for prompt in prompts]
        if len(configs) != len(prompts):
            raise RequestError(f"gen_config is a list of {len(configs)}, but there are {len(prompts)} prompts")
        return [_Row(prompt, config, fields, options) for prompt, config in zip(prompts, configs, strict=True)]

    def _run(
        self, rows: Iterable[_Row], *, whole: bool, queued: Callable[[int, Callable[[], None]], None] | None = None
    ) -> Generator[Response, None, None]:
        """Yields the rows' replies as they come, whole or in pieces. `queued` gets each row's index and canceller."""
        window = 2 * self._runtime.plan.max_batch_size  # keeps the batch full, and leaves other callers room
        inbox = Inbox(self._runtime)

        def replies_until(enough: Callable[[], bool]) -> Generator[Response, None, None]:
            while not enough():
                yield from (reply.take() for reply in inbox.wait() if reply.finish_reason or not whole)

        try:
            for index, row in enumerate(rows):
                try:
                    request = inbox.submit(self._job(row, index))
                except Error as problem:
                    code = "invalid_request" if isinstance(problem, RequestError) else "internal_error"
                    yield Response(finish_reason="error", index=index, error_code=code, error_message=str(problem))
                else:
                    if queued:
                        queued(index, functools.partial(self._runtime.cancel, request))
                yield from replies_until(lambda: len(inbox) < window and inbox.image_bytes < _WINDOW_IMAGE_BYTES)
            yield from replies_until(lambda: not inbox)
        finally:
            inbox.cancel_all()
