"""What clients talk to. It answers for the fleet as a whole, and relays every other request."""

import asyncio

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from turbo.serve.app import route_of
from turbo.serve.errors import ApiError, overloaded
from turbo.serve.exchange import until_client_leaves
from turbo.serve.host import SHUTTING_DOWN, Host
from turbo.serve.replicas.fleet import Fleet
from turbo.serve.replicas.metrics import merged, own_metrics
from turbo.serve.replicas.relay import Relay
from turbo.serve.replicas.routing import gist_of
from turbo.serve.settings import LARGE_BODY_BYTES, ServerConfig
from turbo.serve.wire import json_response


class Front(Host):
    """An ASGI application, to stand behind a door."""

    sockets_per_client = 2

    def __init__(self, fleet: Fleet, config: ServerConfig) -> None:
        super().__init__(config)
        self.fleet = fleet
        self._relays: dict[Relay, int | None] = {}  # and the session_id of each

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = route_of(scope["path"])  # for the log
        body = await Request(scope, receive).body()
        if response := await self._answer_for_all(scope["method"], scope["path"], body):
            await response(scope, receive, send)
        else:
            await self._relay(scope, body, receive, send)

    def fault(self) -> str | None:
        replicas = self.fleet.replicas
        if all(replica.failure for replica in replicas):
            return f"no replica can start again: {replicas[0].failure}"
        return None

    def fail_all(self, error: ApiError) -> None:
        for relay in self._relays:
            relay.fail(error)

    async def _answer_for_all(self, method: str, path: str, body: bytes) -> Response | None:
        match method, path:
            case "GET" | "HEAD", "/health":
                return self._health()
            case "GET", "/metrics" if not self.config.disable_metrics:
                return await self._metrics()
            case "POST", "/abort_request":
                return await self._abort(path, body)
            case "GET", "/terminate":
                self.terminate()
                return Response()
        if method != method.upper():  # the relay's client would make it one that has passed none of its checks
            raise ApiError(405, "Method Not Allowed")
        if not path.startswith("/"):
            raise ApiError(404, "Not Found")
        return None

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        read = body if method == "POST" else b""  # the door has checked no other's depth
        gist = await asyncio.to_thread(gist_of, path, read) if len(read) >= LARGE_BODY_BYTES else gist_of(path, read)
        self._check_admission(gist.session_id, self._relays.values())
        relay = Relay(self.fleet, method, path, body, gist, send)
        self._relays[relay] = gist.session_id
        try:
            await until_client_leaves(relay.run(), receive)
        finally:
            del self._relays[relay]
            scope["state"]["summary"] = relay.summary()

    def _health(self) -> Response:
        replicas, up = self.fleet.replicas, len(self.fleet.up)
        each = [
            {"replica": replica.number, "status": "healthy" if replica.up else "unhealthy", "message": replica.message}
            for replica in replicas
        ]
        serving = up and not self.stopping
        status = "unhealthy" if not serving else "healthy" if up == len(replicas) else "degraded"
        message = SHUTTING_DOWN if self.stopping else f"{up} of {len(replicas)} replicas are up"
        return json_response({"status": status, "message": message, "replicas": each}, 200 if serving else 503)

    async def _metrics(self) -> Response:
        answers = await self.fleet.ask_all("GET", "/metrics")
        pages = {number: answer.body for number, answer in answers.items() if answer.status == 200}
        page = await asyncio.to_thread(merged, pages, own_metrics(self.fleet))
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    async def _abort(self, path: str, body: bytes) -> Response:
        """It has succeeded if it has on any replica."""
        if not (answers := await self.fleet.ask_all("POST", path, body)):
            raise overloaded("no replica is up")
        status, text = min(answers.values())
        return Response(text, status, media_type="application/json" if text else None)
