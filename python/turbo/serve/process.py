"""A process that does nothing but serve: one engine of its own, or a front for replicas."""

import asyncio
import os
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from turbo.engine import Engine
from turbo.errors import DeviceError, Error
from turbo.serve.app import Access, behind_door, make_app
from turbo.serve.recipe import Recipe
from turbo.serve.replicas.isolation import import_ray
from turbo.serve.server import serve, stop_on_signals, tune_process


class Entrance(NamedTuple):
    """How clients come in."""

    listener: socket.socket
    tls: ssl.SSLContext | None
    access: Access
    announce: Callable[[], Awaitable[None]]


def serve_engine(recipe: Recipe, entrance: Entrance) -> None:
    async def main(engine: Engine) -> None:
        with recipe.service(engine) as service:
            stop_on_signals(service)
            tune_process()
            await serve(service, make_app(service, entrance.access), entrance.listener, entrance.tls, entrance.announce)

    with recipe.load() as engine:
        chosen = engine._runtime.plan.session_len
        if recipe.engine.session_len is None and chosen == engine._runtime.spec.context:  # else the plan warns
            print(f"turbo: session_len is {chosen}: the model's whole context fits in memory", file=sys.stderr)
        try:
            asyncio.run(main(engine))
        except DeviceError as fault:
            print(f"turbo: error: {fault}", file=sys.stderr, flush=True)
            os._exit(1)  # an orderly exit would wait for the device


def serve_replicas(recipe: Recipe, entrance: Entrance, count: int, ray_address: str | None) -> None:
    try:
        import_ray(local=ray_address is None)
        from turbo.serve.replicas.front import Front
        from turbo.serve.replicas.launch import run_replicas
    except ModuleNotFoundError as missing:
        remedy = "install turbo with its extra `ray`, as in `pip install '.[ray]'`"
        raise Error(f"--replicas needs Ray Serve, and {missing.name or 'a part of it'} is missing: {remedy}") from None

    async def main(front: Front) -> None:
        tune_process()
        app = behind_door(front, front, entrance.access)
        await serve(front, app, entrance.listener, entrance.tls, entrance.announce)

    run_replicas(recipe, count, ray_address, entrance.listener, main)
