"""A replica's process: the ordinary server, on a port of its own, inside an actor of Ray Serve."""

import asyncio
import collections
import logging
import os
import socket
import threading
import time
from typing import NamedTuple

import ray

from turbo.engine import Engine
from turbo.errors import DeviceError, Error
from turbo.serve.app import Access, make_app
from turbo.serve.listener import reserve_port
from turbo.serve.recipe import Recipe
from turbo.serve.replicas.fleet import Post
from turbo.serve.replicas.isolation import keep_replica_on
from turbo.serve.server import serve, tune_process

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0  # between the front's calls of `report`
_PAUSE_SECONDS = 60  # from a failed start to the next


class Report(NamedTuple):
    process: tuple[str, int]  # its machine and id
    post: Post | None  # once it serves
    failure: str | None  # why it could not start
    log: list[tuple[int, str]]  # new lines, with their levels


class _Log(logging.Handler):
    """Keeps lines for the front. Ray would send them to whichever job started Serve, among its own."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: collections.deque[tuple[int, str]] = collections.deque(maxlen=10_000)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, self.format(record)))

    def take(self) -> list[tuple[int, str]]:
        return [self._lines.popleft() for _ in range(len(self._lines))]


class Worker:
    """It loads on a thread, so that the front can tell a slow load from a replica for which Ray has found no place."""

    def __init__(self, recipe: Recipe, key: str, log_level: int) -> None:
        self._recipe, self._key = recipe, key
        self._host: str = ray.util.get_node_ip_address()
        self._post: Post | None = None
        self._failure: str | None = None
        self._given_up = False
        self._log = _Log()
        logging.getLogger("turbo").addHandler(self._log)
        logging.getLogger("turbo").setLevel(log_level)
        keep_replica_on(self._host)
        threading.Thread(target=self._run, name="turbo server", daemon=True).start()

    async def report(self) -> Report:
        return Report((self._host, os.getpid()), self._post, self._failure, self._log.take())

    async def check_health(self) -> None:
        """Serve calls this, and replaces a replica that raises, hangs or has gone."""
        if self._given_up:
            raise Error(self._failure)

    def _run(self) -> None:
        try:
            with reserve_port(self._host, 0) as listener, self._recipe.load() as engine:
                asyncio.run(self._serve(engine, listener))
        except Error as problem:
            self._failure = str(problem)
        except Exception as problem:
            logger.exception("a replica failed through a fault in turbo; please report it")
            self._failure = f"{type(problem).__name__}: {problem}"
        time.sleep(_PAUSE_SECONDS)
        self._given_up = True

    async def _serve(self, engine: Engine, listener: socket.socket) -> None:
        plan = engine._runtime.plan
        pages = engine.stats().pages_total if plan.prefix_caching else 0

        async def announce() -> None:
            port = listener.getsockname()[1]
            self._post = Post(self._host, port, os.getpid(), plan.session_len, service.batch, pages)

        with self._recipe.service(engine) as service:
            tune_process()
            try:
                await serve(service, make_app(service, Access([self._key])), listener, None, announce)
            except DeviceError as fault:
                logger.error("%s", fault)
                await asyncio.sleep(2 * REPORT_SECONDS)  # for the front to fetch that line
                os._exit(1)  # an orderly exit would wait for the device
