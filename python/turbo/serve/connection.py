"""The limits on connections that uvicorn lacks."""

import asyncio
import logging
import resource
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from turbo.serve import wire
from turbo.serve.errors import ApiError, overloaded

logger = logging.getLogger(__name__)

_SPARE_CONNECTIONS = 128  # over the limit, that are told so. Any more are dropped.
_SPARE_DESCRIPTORS = _SPARE_CONNECTIONS + 256


def allow_connections(wanted: int, sockets_each: int = 1) -> int:
    """Raises the process's limit on open files as far as they need, and returns how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(wanted * sockets_each + _SPARE_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    allowed = min(wanted, max(soft - _SPARE_DESCRIPTORS, soft // 4) // sockets_each)
    if allowed < wanted:
        logger.warning("--max-connections is lowered to %d, since `ulimit -Hn` is %d", allowed, hard)
    return allowed


class Connection(H11Protocol):
    def __init__(self, *, most: int, request_timeout: float, **uvicorn: Any) -> None:
        super().__init__(**uvicorn)
        self._most, self._request_timeout = most, request_timeout
        self._deadline: asyncio.TimerHandle | None = None
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch()
        if len(self.connections) > self._most + _SPARE_CONNECTIONS:
            transport.abort()
        elif len(self.connections) > self._most:
            self._refuse(overloaded(f"the server has its limit of {self._most} connections (--max-connections)"))

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        if self._between_requests():
            self._unwatch()
        super().data_received(data)
        self._watch()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._between_requests():  # uvicorn times an idle connection
            self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unwatch()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        limit = self.config.h11_max_incomplete_event_size
        self._refuse(ApiError(400, f"the request is not valid HTTP, or its headers pass the limit of {limit} bytes"))

    def _between_requests(self) -> bool:
        return self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]

    def _watch(self) -> None:
        """The clock runs while the client owes a request, or the rest of one."""
        if self._refused:
            return
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._unwatch()
        elif not self._deadline:
            self._deadline = self.loop.call_later(self._request_timeout, self._time_out)

    def _unwatch(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._between_requests():
            self.transport.close()
        else:
            self._refuse(
                ApiError(408, f"the request took over {self._request_timeout:g} s to send (--request-timeout)")
            )

    def _refuse(self, error: ApiError) -> None:
        """Closes only after a moment of reading on: unread data would reset the connection, and lose the answer."""
        self._refused = True
        self._unwatch()
        self._deadline = self.loop.call_later(1, self.transport.abort)
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = wire.encode(error.openai())
            headers = {"content-type": "application/json", "content-length": len(body), "connection": "close"}
            lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
            lines += [f"{name}: {value}" for name, value in {**headers, **(error.headers or {})}.items()]
            self.transport.write("\r\n".join([*lines, "", ""]).encode() + body)

    def shutdown(self) -> None:
        if self._refused:
            self.transport.close()
        else:
            super().shutdown()
