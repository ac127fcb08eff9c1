"""A request from its admission to its last byte, or to the moment its client leaves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import starlette.responses
from starlette.types import Receive, Scope, Send

from turbo._reply import Response, joined
from turbo._request import Job
from turbo.serve import wire
from turbo.serve.call import WholeWriter, Writer
from turbo.serve.generation import Generation
from turbo.serve.settings import KEEP_ALIVE_SECONDS

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx gathers the events
]
_FEW_TOKENS = 4096  # take a few milliseconds to write


async def until_client_leaves(answer: Coroutine[Any, Any, None], receive: Receive) -> None:
    """For a request whose body has been read, so that only a disconnect can come."""
    answering, leaving = asyncio.create_task(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if answering.done():
            answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


class Work(NamedTuple):
    admit: Callable[[], AbstractContextManager[Generation]]  # takes a place in the queue, or raises
    prepare: Callable[[], Awaitable[list[Job]]]  # checks and tokenises, or raises
    offload: Callable[..., Awaitable[Any]]  # calls a function with arguments, on another thread


class Exchange(starlette.responses.Response):
    """What it raises before a stream has begun becomes an error status."""

    def __init__(self, work: Work, writer: WholeWriter, stream: Writer | None = None) -> None:
        """The answer is a stream if there is a writer for one."""
        super().__init__()
        self._work, self._writer, self._stream = work, writer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._work.admit() as generation:
            try:
                await until_client_leaves(self._answer(generation, scope, receive, send), receive)
            finally:
                generation.abort()
                await generation.wait()
                scope["state"]["summary"] = generation.summary()

    async def _answer(self, generation: Generation, scope: Scope, receive: Receive, send: Send) -> None:
        jobs = await self._work.prepare()
        generation.start(jobs)
        if self._stream:
            await self._send_stream(generation, self._stream, jobs[0].input_token_len, send)
            return
        await generation.wait()
        if generation.error:
            raise generation.error
        body = await self._write(generation, self._whole)
        await starlette.responses.Response(body, media_type="application/json")(scope, receive, send)

    async def _send_stream(self, generation: Generation, writer: Writer, input_tokens: int, send: Send) -> None:
        loop = asyncio.get_running_loop()
        last_sent = loop.time()

        async def emit(data: bytes, more: bool = True) -> None:
            nonlocal last_sent
            await send({"type": "http.response.body", "body": data, "more_body": more})
            last_sent = loop.time()

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await emit(writer.begin(input_tokens))
        while True:
            alarm = loop.call_at(last_sent + KEEP_ALIVE_SECONDS, generation.changed.set)
            await generation.changed.wait()
            alarm.cancel()
            generation.changed.clear()
            ended = generation.ended
            data = await self._write(generation, lambda pieces: b"".join(map(writer.piece, pieces)))
            if ended:
                error = generation.error
                await emit(data + (writer.fail(error) if error else writer.end()), more=False)
                return
            if data or loop.time() >= last_sent + KEEP_ALIVE_SECONDS:
                await emit(data or writer.keep_alive)

    async def _write(self, generation: Generation, write: Callable[[list[Response]], bytes]) -> bytes:
        if generation.held_tokens <= _FEW_TOKENS:
            return write(generation.take())
        data: bytes = await self._work.offload(write, generation.take())
        return data

    def _whole(self, pieces: list[Response]) -> bytes:
        replies: dict[int, list[Response]] = {}
        for piece in pieces:
            replies.setdefault(piece.index, []).append(piece)
        return wire.encode(self._writer.whole([joined(replies[index]) for index in sorted(replies)]))
