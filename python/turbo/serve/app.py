"""Puts the routes together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from turbo._fields import byte_count
from turbo.serve.door import Door
from turbo.serve.errors import api_error
from turbo.serve.host import Host
from turbo.serve.routes import chat, completions, lmdeploy, messages, page, responses, status
from turbo.serve.service import Service

_ROUTERS = [module.router for module in (chat, completions, lmdeploy, messages, page, responses, status)]


class Access(NamedTuple):
    """Who may call."""

    keys: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    allow_methods: Sequence[str] = ("*",)
    allow_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False


def make_app(service: Service, access: Access) -> ASGIApp:
    docs: dict[str, Any] = {"openapi_url": None} if service.config.disable_fastapi_docs else {}
    app = FastAPI(title="turbo", **docs)
    app.state.service = service
    for router in _ROUTERS:
        app.include_router(router)

    async def refuse(request: Request, problem: Exception) -> Response:
        return api_error(problem).response(request.scope["path"])

    # FastAPI answers these two itself. Every other exception reaches the door.
    app.add_exception_handler(HTTPException, refuse)
    app.add_exception_handler(RequestValidationError, refuse)
    app.add_middleware(lambda routes: behind_door(routes, service, access))  # within FastAPI's handler of last resort
    return app


def behind_door(app: ASGIApp, host: Host, access: Access) -> ASGIApp:
    door = Door(app, access.keys, byte_count(host.config.max_body_bytes), host.bodies)
    if not access.allow_origins:
        return door
    # Outermost, since a browser's preflight has no key, and it must be able to read errors.
    return CORSMiddleware(
        door,
        allow_origins=access.allow_origins,
        allow_methods=access.allow_methods,
        allow_headers=access.allow_headers,
        allow_credentials=access.allow_credentials,
    )


def route_of(path: str) -> Route | None:
    routes = (route for router in _ROUTERS for route in router.routes if isinstance(route, Route))
    return next((route for route in routes if route.path_regex.match(path)), None)
