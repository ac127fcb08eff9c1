"""What every request passes on its way to a route: the key, the limits on its body, and the log."""

import asyncio
import hashlib
import hmac
import logging
import time
from collections.abc import Sequence

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turbo.serve.budget import Budget
from turbo.serve.errors import ApiError, api_error
from turbo.serve.settings import MAX_JSON_DEPTH, MAX_JSON_NODES, MAX_JSON_VALUES

logger = logging.getLogger(__name__)

_NEED_NO_KEY = {"/", "/health", "/docs", "/redoc", "/openapi.json"}
_POLLED = {"/health", "/metrics"}  # logged at DEBUG
_CLIENT_LEFT = 499  # nginx's status for it
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


class Door:
    def __init__(self, app: ASGIApp, keys: Sequence[str], max_body_bytes: int, bodies: Budget) -> None:
        self._app = app
        self._keys = [_digest(key.encode(errors="surrogateescape")) for key in keys]
        self._max_body_bytes = max_body_bytes
        self._bodies = bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.monotonic(), _CLIENT_LEFT
        state = scope.setdefault("state", {})
        state["body_bytes"] = 0

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._pass(scope, receive, send_noting_status)
        except Exception as problem:
            error = api_error(problem)
            if status == _CLIENT_LEFT:  # or else the answer has begun, and the connection is cut
                await error.response(scope["path"])(scope, receive, send_noting_status)
        finally:
            self._bodies.give_back(state["body_bytes"])
            _log(scope, status, time.monotonic() - start)

    async def _pass(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if self._keys and scope["path"] not in _NEED_NO_KEY:
            self._check_key(headers)
        body = await self._read(scope, headers, receive)
        if body is None:
            return
        if body and scope["method"] == "POST":
            if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
                raise ApiError(415, "the body must be JSON, with the header Content-Type: application/json")
            if len(body) < 2**20:
                check_structure(body)
            else:
                await asyncio.to_thread(check_structure, body)
        unread = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests have one length, and every pair is compared, so the time taken says nothing of any key.
        if not sum(hmac.compare_digest(_digest(text.encode("latin-1")), key) for text in offered for key in self._keys):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})

    async def _read(self, scope: Scope, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client leaves. Bytes are counted as they come, so a claimed length holds nothing."""
        state, chunks, more = scope["state"], [], True
        self._check_size(int(headers.get("content-length", 0)))
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            chunk, more = message.get("body", b""), message.get("more_body", False)
            self._check_size(state["body_bytes"] + len(chunk))
            self._bodies.take(len(chunk))
            state["body_bytes"] += len(chunk)
            chunks.append(chunk)
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise ApiError(413, f"the body is over the limit of {self._max_body_bytes} bytes (--max-body-bytes)")


def check_structure(body: bytes) -> None:
    """Refuses JSON that is too deep or has too many values, before any parser spends stack or memory on it."""
    if b"\0" in body:
        raise ApiError(400, "the body is not valid JSON in UTF-8: it holds a zero byte")
    if len(body) < MAX_JSON_NODES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(quotes | np.logical_xor.accumulate(quotes))]  # those outside strings
    opens, commas, colons = np.isin(marks, list(b"[{")), marks == ord(","), marks == ord(":")
    if np.count_nonzero(opens | commas) > MAX_JSON_VALUES:
        raise ApiError(413, f"the body's JSON is over the limit of {MAX_JSON_VALUES} values")
    steps = np.where(opens[~(commas | colons)], np.int8(1), np.int8(-1))
    if np.cumsum(steps, dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body's JSON nesting is over the limit of {MAX_JSON_DEPTH} levels")
    if np.count_nonzero(opens | colons) > MAX_JSON_NODES:
        raise ApiError(413, f"the body's JSON is over the limit of {MAX_JSON_NODES} objects, arrays and keys")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _log(scope: Scope, status: int, seconds: float) -> None:
    """Names the route and not the path, which is the client's own text."""
    route = getattr(scope.get("route"), "path", None) or (scope["path"] if scope["path"] in _NEED_NO_KEY else "-")
    level = logging.DEBUG if route in _POLLED and status == 200 else logging.INFO
    client = (scope.get("client") or ["-"])[0]
    summary = scope["state"].get("summary", "")
    logger.log(level, "%s", f"{client} {scope['method'][:7]} {route} {status} {seconds:.3f}s {summary}".rstrip())
