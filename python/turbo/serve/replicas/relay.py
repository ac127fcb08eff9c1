"""One request on its way to a replica and back, and to another if that one fails before it has begun to answer."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

import aiohttp
from starlette.types import Message, Send

from turbo.serve.errors import ApiError, overloaded
from turbo.serve.replicas.fleet import UNREACHABLE, Fleet, Post, Replica
from turbo.serve.replicas.routing import Gist, choose
from turbo.serve.replicas.streams import Stream, error_in

_T = TypeVar("_T")

_MOST_ATTEMPTS = 3  # that may have harmed a replica, so that a request which brings one down spares the rest
_PATIENCE_SECONDS = 120  # for a replacement, while no replica is up
_OWN_HEADERS = (b"connection", b"date", b"transfer-encoding")


class Relay:
    def __init__(self, fleet: Fleet, method: str, path: str, body: bytes, gist: Gist, send: Send) -> None:
        self._fleet, self._gist, self._send = fleet, gist, send
        self._method, self._path, self._body = method, path, body
        self._stream: Stream | None = None  # once its headers have been sent
        self._step: asyncio.Task[Any] | None = None
        self._stopped: ApiError | None = None
        self._refused_by: set[Post | None] = set()
        self._attempts = 0
        self._route: list[int] = []  # the replicas that it has been tried on

    async def run(self) -> None:
        """What it raises before a stream has begun becomes an error status."""
        try:
            last_messages = await self._try_replicas()
        except ApiError as error:
            if not self._stream:
                raise
            last_messages = [_body(self._stream.fail(error))]
        for message in last_messages:
            await self._send(message)

    def fail(self, error: ApiError) -> None:
        self._stopped = error
        if self._step:
            self._step.cancel()

    def summary(self) -> str:
        return f"replica={','.join(map(str, self._route)) or '-'}"

    async def _try_replicas(self) -> list[Message]:
        setback = overloaded("no replica is up")
        for _ in range(len(self._fleet.replicas) + _MOST_ATTEMPTS):
            if not (replica := await self._choose()):
                break
            self._fleet.retries += bool(self._route)
            self._route.append(replica.number)
            with replica.traffic.carrying(self._gist):
                outcome = await self._take_step(self._attempt(replica), replica.attempts) or _lost(replica)
            if not isinstance(outcome, ApiError):
                return outcome
            setback = outcome
            if self._attempts >= _MOST_ATTEMPTS or (self._stream and self._stream.begun):
                break
        raise setback

    async def _choose(self) -> Replica | None:
        if not self._fleet.up:
            await self._take_step(self._wait_for_replica(), set())
        candidates = {replica.traffic: replica for replica in self._fleet.up if replica.post not in self._refused_by}
        return candidates[choose(list(candidates), self._gist)] if candidates else None

    async def _wait_for_replica(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._fleet.any_up.wait(), _PATIENCE_SECONDS)

    async def _take_step(self, work: Coroutine[Any, Any, _T], watched: set[asyncio.Task[Any]]) -> _T | None:
        """None if it is cancelled as one of `watched`."""
        self._step = step = asyncio.create_task(work)
        watched.add(step)
        if self._stopped:
            step.cancel()
        try:
            await asyncio.wait([step])
        finally:
            watched.discard(step)
            step.cancel()
        if not step.cancelled():
            return step.result()
        if self._stopped:
            raise self._stopped
        return None

    async def _attempt(self, replica: Replica) -> list[Message] | ApiError:
        """Returns what is left to send, or why another replica should be tried."""
        post = replica.post
        self._attempts += 1
        try:
            async with replica.request(self._method, self._path, self._body) as response:
                if response.content_type == "text/event-stream":
                    return await self._pass_stream(response)
                return self._judge(response, await response.read(), post)
        except ApiError as refusal:
            self._refused_by.add(post)
            if refusal.status >= 500 and replica.up:
                await replica.probe()  # if that was its last word, there is a replacement to wait for
            self._attempts -= replica.up and refusal.status != 500  # being full or too short did it no harm
            return refusal
        except UNREACHABLE as cause:
            self._attempts -= isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            if replica.up and replica.post == post:
                replica.went_down("the connection to it was lost")
            return _lost(replica)

    async def _pass_stream(self, response: aiohttp.ClientResponse) -> list[Message]:
        if not self._stream:
            self._stream = Stream(self._path)
            await self._send(_start(response))
        self._stream.restart()
        async for data in response.content.iter_any():
            if events := self._stream.pass_on(data):
                await self._send(_body(events, more=True))
        return [_body(b"")]

    def _judge(self, response: aiohttp.ClientResponse, body: bytes, post: Post | None) -> list[Message]:
        if response.status >= 500 or self._stream or (response.status == 400 and self._rule_out_as_short(post)):
            raise error_in(body, response.status)
        return [_start(response), _body(body)]

    def _rule_out_as_short(self, post: Post | None) -> bool:
        """On mixed cards, a prompt that is too long for one replica may fit another. Returns whether one is longer."""
        posts = {replica.post for replica in self._fleet.up}
        as_short = {other for other in posts if other and post and other.session_len <= post.session_len}
        self._refused_by |= as_short
        return bool(posts - self._refused_by)


def _lost(replica: Replica) -> ApiError:
    return overloaded(f"replica {replica.number} was lost before the reply was finished: send the request again")


def _start(response: aiohttp.ClientResponse) -> Message:
    headers = {name.lower(): value for name, value in response.raw_headers if name.lower() not in _OWN_HEADERS}
    if b"location" in headers:  # it names the replica
        headers[b"location"] = b"/" + headers[b"location"].split(b"/", 3)[-1].lstrip(b"/")
    return {"type": "http.response.start", "status": response.status, "headers": list(headers.items())}


def _body(data: bytes, more: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
