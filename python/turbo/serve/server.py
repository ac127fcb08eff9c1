"""The server's life: it starts listening, serves, and ends when it is told to or after a fault."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, cast

import uvicorn

from turbo.errors import DeviceError
from turbo.serve.app import Access, make_app
from turbo.serve.connection import Connection, allow_connections, listen
from turbo.serve.errors import ApiError
from turbo.serve.service import Service
from turbo.serve.settings import IDLE_CONNECTION_SECONDS, MAX_HEADER_BYTES

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # for errors to reach the clients


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to the caller: uvicorn would raise one again at the end, and not exit with 0


async def serve(
    service: Service,
    access: Access,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    announce: Callable[[], Awaitable[None]],
) -> None:
    """Returns once the service has been stopped. Raises DeviceError if the engine has faulted."""
    server = _Uvicorn(_uvicorn_config(service, access, tls))
    listen(listener)
    serving = asyncio.create_task(server.serve([listener]))
    announcing = asyncio.ensure_future(announce())
    try:
        await _until(lambda: service.stopping or serving.done() or service.fault())
        service.stopping = True
        server.should_exit = True
        logger.info("stopping: open requests have %g s to finish", service.config.shutdown_timeout)
        await _until(lambda: service.hurried or serving.done() or service.fault(), service.config.shutdown_timeout)

        service.fail_all(ApiError(503, service.fault() or "the server shut down before the reply was finished"))
        await _until(serving.done, _LAST_WORDS_SECONDS)
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
    finally:
        announcing.cancel()
        service.close()
    if fault := service.fault():
        raise DeviceError(f"the engine has stopped after a fault: {fault}")


def _uvicorn_config(service: Service, access: Access, tls: ssl.SSLContext | None) -> uvicorn.Config:
    most = allow_connections(service.config.max_connections)
    connection = functools.partial(Connection, most=most, request_timeout=service.config.request_timeout)
    config = uvicorn.Config(
        make_app(service, access),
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


async def _until(condition: Callable[[], object], seconds: float = float("inf")) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition() and loop.time() < deadline:
        await asyncio.sleep(0.05)
