"""The server's life: it starts listening, serves, and ends when it is told to or after a fault."""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from turbo.errors import DeviceError
from turbo.serve.connection import Connection, allow_connections
from turbo.serve.errors import ApiError
from turbo.serve.host import Host
from turbo.serve.listener import listen
from turbo.serve.settings import IDLE_CONNECTION_SECONDS, MAX_HEADER_BYTES

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # for errors to reach the clients


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the caller: uvicorn would raise one again at the end, and not exit with 0


async def serve(
    host: Host,
    app: ASGIApp,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    announce: Callable[[], Awaitable[None]],
) -> None:
    """Returns once the host has been stopped. Raises DeviceError if it has faulted."""
    server = _Uvicorn(_uvicorn_config(host, app, tls))
    listen(listener)
    serving = asyncio.create_task(server.serve([listener]))
    announcing = asyncio.ensure_future(announce())
    try:
        await until(lambda: host.stopping or serving.done() or host.fault())
        host.stopping = True
        server.should_exit = True
        logger.info("stopping: open requests have %g s to finish", host.config.shutdown_timeout)
        await until(lambda: host.hurried or serving.done() or host.fault(), host.config.shutdown_timeout)

        host.fail_all(ApiError(503, host.fault() or "the server shut down before the reply was finished"))
        await until(serving.done, _LAST_WORDS_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
    finally:
        announcing.cancel()
    if fault := host.fault():
        raise DeviceError(f"the engine has stopped after a fault: {fault}")


def stop_on_signals(host: Host) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, host.stop)


def tune_process() -> None:
    """For a process that does nothing but serve, once all is loaded."""
    # The loop gives up the GIL at each write, and would wait 5 ms for a thread that renders a template to hand it back.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # collections pause every stream, so they skip what is here to stay


def _uvicorn_config(host: Host, app: ASGIApp, tls: ssl.SSLContext | None) -> uvicorn.Config:
    most = allow_connections(host.config.max_connections, host.sockets_per_client)
    connection = functools.partial(Connection, most=most, request_timeout=host.config.request_timeout)
    config = uvicorn.Config(
        app,
        http=cast(Any, connection),
        ws="none",
        lifespan="off",
        backlog=most,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
    )
    config.load()
    config.ssl = tls
    return config


async def until(condition: Callable[[], object], seconds: float = float("inf")) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition() and loop.time() < deadline:
        await asyncio.sleep(0.05)
