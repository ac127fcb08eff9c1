"""Puts the routes together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from turbo._fields import byte_count
from turbo.serve.door import Door
from turbo.serve.errors import api_error
from turbo.serve.routes import chat, completions, lmdeploy, messages, page, responses, status
from turbo.serve.service import Service


class Access(NamedTuple):
    """Who may call."""

    keys: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    allow_methods: Sequence[str] = ("*",)
    allow_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False


def make_app(service: Service, access: Access) -> FastAPI:
    docs: dict[str, Any] = {"openapi_url": None} if service.config.disable_fastapi_docs else {}
    app = FastAPI(title="turbo", **docs)
    app.state.service = service
    for module in (chat, completions, lmdeploy, messages, page, responses, status):
        app.include_router(module.router)

    async def refuse(request: Request, problem: Exception) -> Response:
        return api_error(problem).response(request.scope["path"])

    # FastAPI answers these two itself. Every other exception reaches the door.
    app.add_exception_handler(HTTPException, refuse)
    app.add_exception_handler(RequestValidationError, refuse)
    most_bytes = byte_count(service.config.max_body_bytes)
    app.add_middleware(Door, keys=access.keys, max_body_bytes=most_bytes, bodies=service.bodies)
    if access.allow_origins:  # outermost, since a browser's preflight has no key, and it must be able to read errors
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allow_origins,
            allow_methods=access.allow_methods,
            allow_headers=access.allow_headers,
            allow_credentials=access.allow_credentials,
        )
    return app
