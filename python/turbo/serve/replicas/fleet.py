"""The replicas as the front knows them: where each listens, whether it is well, and what it has been sent."""

import asyncio
import contextlib
import io
import json
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from yarl import URL

from turbo.serve.replicas.prefixes import Prefixes
from turbo.serve.replicas.routing import Traffic
from turbo.serve.settings import IDLE_CONNECTION_SECONDS

logger = logging.getLogger(__name__)

UNREACHABLE = (aiohttp.ClientError, asyncio.TimeoutError, OSError)
ANSWER_SECONDS = 10  # for what takes a replica no work

_PROBE_SECONDS = 1.0  # between probes
_MOST_MISSES = 3  # probes in a row, after which its open requests are given up


class Post(NamedTuple):
    """A replica's process that has loaded the model and listens."""

    host: str
    port: int
    pid: int
    session_len: int
    batch: int
    cached_pages: int  # the most that its prefix cache holds


class Answer(NamedTuple):
    status: int
    body: bytes


class Replica:
    """One of the fleet's places. A process that is replaced keeps its number."""

    def __init__(self, number: int, client: aiohttp.ClientSession, changed: Callable[[], None]) -> None:
        self.number = number
        self.post: Post | None = None
        self.traffic = Traffic(1, Prefixes(0))
        self.up = False
        self.message = "it is starting"  # what it says of itself, or why it is down
        self.failure: str | None = None  # why its last start failed
        self.starts = 0  # that succeeded
        self.attempts: set[asyncio.Task[Any]] = set()  # at its open requests
        self._client, self._changed = client, changed
        self._misses = 0
        self._reached = False  # at this post

    def found(self, post: Post | None) -> None:
        """Its current process. None while that loads the model."""
        if post == self.post:
            return
        self._cut()
        self.post, self._misses, self._reached = post, 0, False
        self.went_down("it is starting")
        if post:
            self.traffic = Traffic(post.batch, Prefixes(post.cached_pages))

    def failed(self, reason: str) -> None:
        """It could not start."""
        if reason != self.failure and self.starts:  # the first start's failure is the command's
            logger.error("replica %d cannot start again: %s", self.number, reason)
        self.failure = reason
        self.went_down(reason)

    def went_down(self, reason: str) -> None:
        """It gets no more requests until it passes a probe."""
        if self.up:
            logger.warning("replica %d is down: %s", self.number, reason)
        self.up, self.message = False, reason
        self._changed()

    def request(
        self, method: str, path: str, body: bytes = b"", seconds: float | None = None
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, at which the replica cancels the request."""
        if not self.post:
            raise ConnectionError("the replica has no process")
        host = f"[{self.post.host}]" if ":" in self.post.host else self.post.host
        url = URL(f"http://{host}:{self.post.port}/{quote(path.removeprefix('/'))}", encoded=True)
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=ANSWER_SECONDS)
        data = io.BytesIO(body) if body else None
        return self._client.request(method, url, data=data, allow_redirects=False, timeout=timeout)

    async def ask(self, method: str, path: str, body: bytes = b"") -> Answer | None:
        with contextlib.suppress(*UNREACHABLE):
            async with self.request(method, path, body, ANSWER_SECONDS) as response:
                return Answer(response.status, await response.read())
        return None

    async def probe(self) -> None:
        post, answer = self.post, await self.ask("GET", "/health")
        if post is None or post != self.post:
            return
        message = "it does not answer"
        with contextlib.suppress(ValueError, LookupError, TypeError):
            message = json.loads(answer.body)["message"] if answer else message
        if answer and answer.status == 200:
            self._came_up(post, message)
        elif self.up or answer:  # silence does not replace a reason
            self.went_down(message)

    async def watch(self) -> None:
        """A machine that has lost its power or its network closes no connection."""
        while True:
            post = self.post
            await self.probe()
            if post and post == self.post:
                self._misses = 0 if self.up else self._misses + 1
                if self._misses >= _MOST_MISSES:
                    self._give_up(post)
            await asyncio.sleep(_PROBE_SECONDS)

    def _came_up(self, post: Post, message: str) -> None:
        if not self.up:
            where = f"process {post.pid} on {post.host}, with session_len {post.session_len}"
            logger.warning("replica %d is up: %s", self.number, where)
        self.starts += not self._reached
        self.up, self.message, self.failure, self._reached = True, message, None, True
        self._changed()

    def _give_up(self, post: Post) -> None:
        self._cut()
        if not self._reached:
            self.failed(f"its port {post.port} cannot be reached: the cluster's machines must be open to each other")

    def _cut(self) -> None:
        for attempt in self.attempts:
            attempt.cancel()


class Fleet:
    def __init__(self, count: int, client: aiohttp.ClientSession) -> None:
        self.replicas = [Replica(number, client, self._changed) for number in range(count)]
        self.any_up = asyncio.Event()
        self.retries = 0

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    async def ask_all(self, method: str, path: str, body: bytes = b"") -> dict[int, Answer]:
        """By number, from those that answer."""
        replicas = self.up
        answers = await asyncio.gather(*(replica.ask(method, path, body) for replica in replicas))
        return {replica.number: answer for replica, answer in zip(replicas, answers, strict=True) if answer}

    def _changed(self) -> None:
        if self.up:
            self.any_up.set()
        else:
            self.any_up.clear()


@contextlib.asynccontextmanager
async def watched_fleet(count: int, key: str) -> AsyncIterator[Fleet]:
    """`key` is the one that the replicas ask for. No client's key or other header reaches them."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_SECONDS / 5)
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as client:
        fleet = Fleet(count, client)
        watching = [asyncio.create_task(replica.watch()) for replica in fleet.replicas]
        try:
            yield fleet
        finally:
            for task in watching:
                task.cancel()
