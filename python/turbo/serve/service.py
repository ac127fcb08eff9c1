"""The engine as the routes see it: its defaults and its queue."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from starlette.responses import Response

from turbo._fields import INT_MAX, byte_count, shown
from turbo._inbox import LoopInbox
from turbo._request import Job, Order
from turbo.config import GenerationConfig
from turbo.engine import Engine
from turbo.errors import PromptTooLongError, RequestError
from turbo.serve.budget import Budget
from turbo.serve.call import Call, Writer
from turbo.serve.errors import ApiError, naming_field
from turbo.serve.exchange import Exchange, Work
from turbo.serve.generation import Generation
from turbo.serve.host import Host
from turbo.serve.metrics import Metrics
from turbo.serve.scoring import Score, Scoring
from turbo.serve.settings import MAX_ENCODED_TOKENS, ServerConfig
from turbo.serve.threads import Threads
from turbo.text.prompt import Prompt, PromptOptions, read_prompt
from turbo.vl.album import Album
from turbo.vl.limits import Guard

_T = TypeVar("_T")


class Service(Host):
    def __init__(self, engine: Engine, config: ServerConfig, name: str, defaults: Mapping[str, Any]) -> None:
        """`defaults` are fields of GenerationConfig, for requests that leave them out."""
        super().__init__(config)
        self.engine = engine
        self.name = name
        self.tokenizer = engine._runtime.tokenizer
        self.session_len = engine._runtime.plan.session_len

        most_running, most_waiting = config.max_concurrent_requests or INT_MAX, config.max_queued_requests
        self.batch = min(engine._runtime.plan.max_batch_size, most_running)
        self._replies = Budget(
            self.batch + most_waiting, f"over {most_waiting} requests would be waiting (--max-queued-requests)"
        )
        self.guard = Guard(config.allowed_media_domains, byte_count(config.max_queued_image_bytes))
        self.metrics = Metrics(name, engine, lambda: self._replies.used)

        self._defaults = {**defaults, "do_sample": True}
        self._inbox = LoopInbox(engine._runtime, asyncio.get_running_loop())
        self._gate = asyncio.Semaphore(most_running)
        self._scoring_turn = asyncio.Lock()
        self._generations: dict[Generation, int | None] = {}  # and the session_id of each
        self._threads = Threads()

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"the model {shown(name)} does not exist: this server has {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def answer(
        self, request: Request, calls: Sequence[Call], writer: Writer, *, stream: bool, session_id: int | None = None
    ) -> Response:
        """The work is done as the response is sent, and stops if the client leaves."""
        replies = sum(call.n for call in calls)
        size = request.state.body_bytes * replies // len(calls)  # each reply to a prompt holds a copy of it
        album = Album(self.engine._runtime.intake, self.guard)  # where there are images, there is one call

        async def prepare() -> list[Job]:
            await self._open_images(request, calls[0], album)
            jobs: list[Job] = []
            for call in calls:
                fields = self._fields(call)
                with _naming_fields(call, *fields):
                    order = await self._threads.for_prompt(size, album).run(self._order, call, fields, album)
                    pool = self._threads.for_prompt(size, album, guided=bool(order.grammar))
                    jobs += await pool.run(order.jobs, len(jobs), call.n)
            return jobs

        @contextlib.contextmanager
        def admit() -> Iterator[Generation]:
            with self._admit(replies, size - request.state.body_bytes, session_id) as generation, album:
                yield generation

        return Exchange(Work(admit, prepare, self.offload_slow), writer, writer if stream else None)

    def score(self, request: Request, prompt: Prompt) -> Response:
        score = Score(self.engine._runtime, prompt)

        async def prepare() -> list[Job]:
            return [await self.offload(request, score.job)]

        kind = functools.partial(Scoring, turn=self._scoring_turn, reduce=lambda: self.offload_slow(score.reduce))
        return Exchange(Work(functools.partial(self._admit, 1, 0, None, kind), prepare, self.offload_slow), score)

    async def count_tokens(self, request: Request, call: Call) -> int:
        """An estimate, if there are millions."""
        runtime, limit = self.engine._runtime, max(self.session_len, MAX_ENCODED_TOKENS)
        with Album(runtime.intake, self.guard) as album:
            await self._open_images(request, call, album)
            encode = functools.partial(runtime.prompts.encode, limit=limit, lay_out=album.lay_out)
            try:
                return len((await self.offload(request, encode, call.prompt, self._options(call))).ids)
            except PromptTooLongError as problem:
                return problem.tokens

    async def offload(self, request: Request, function: Callable[..., _T], *arguments: Any) -> _T:
        """Runs work that grows with the request on another thread."""
        return await self._threads.for_prompt(request.state.body_bytes).run(function, *arguments)

    async def offload_slow(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """The same, for work that is slow however small the request."""
        return await self._threads.large.run(function, *arguments)

    def abort(self, session_id: int | None = None) -> int:
        """Ends that session's request, or all, with `finish_reason="abort"`. Returns how many there were."""
        chosen = [generation for generation, session in self._generations.items() if session_id in (None, session)]
        for generation in chosen:
            generation.abort()
        return len(chosen)

    def fail_all(self, error: ApiError) -> None:
        for generation in self._generations:
            generation.fail(error)

    def fault(self) -> str | None:
        return self.engine._runtime.stats().fault

    def close(self) -> None:
        self._threads.close()

    @contextlib.contextmanager
    def _admit(
        self, replies: int, size: int, session_id: int | None, kind: Callable[..., Generation] = Generation
    ) -> Iterator[Generation]:
        self._check_admission(session_id, self._generations.values())
        with self._replies.holding(replies), self.bodies.holding(size):
            generation = kind(self._inbox, self._gate, self.metrics)
            self._generations[generation] = session_id
            try:
                yield generation
            finally:
                del self._generations[generation]

    async def _open_images(self, request: Request, call: Call, album: Album) -> None:
        """Fetches and measures them. No thread waits for a download."""
        if not self.engine._runtime.intake.settings:  # the job refuses any
            return
        with _naming_fields(call):
            download = await self.offload(request, lambda: album.fetch(read_prompt(call.prompt, call.options)[1]))
            if download:
                await asyncio.wrap_future(download)
            if album.attachments:
                await self._threads.images.run(album.lay_out, album.attachments)

    def _fields(self, call: Call) -> dict[str, Any]:
        fields = self._defaults | {name: value for name, value in call.fields.items() if value is not None}
        cap = self.config.max_new_tokens
        fields["max_new_tokens"] = min(filter(None, (fields.get("max_new_tokens"), cap)), default=None)
        if cap and "min_new_tokens" in fields:
            fields["min_new_tokens"] = min(fields["min_new_tokens"], cap)
        return fields

    def _order(self, call: Call, fields: Mapping[str, Any], album: Album) -> Order:
        return Order(self.engine._runtime, call.prompt, GenerationConfig(**fields), self._options(call), album)

    def _options(self, call: Call) -> PromptOptions:
        defaults = dict(self.config.chat_template_kwargs or {})
        if call.options.reasoning_effort is not None:  # the request has spoken on both
            defaults.pop("enable_thinking", None)
            defaults.pop("reasoning_effort", None)
        return call.options._replace(chat_template_kwargs={**defaults, **(call.options.chat_template_kwargs or {})})


@contextlib.contextmanager
def _naming_fields(call: Call, *fields: str) -> Iterator[None]:
    try:
        yield
    except RequestError as problem:
        known = ("messages", "input", "image_data", *PromptOptions._fields, *fields)
        raise naming_field(problem, {name: call.names.get(name, name) for name in known}) from None


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]  # for a route's parameter
