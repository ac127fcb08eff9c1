"""The life of a server with replicas: Ray, then the replicas, then the front, and the same backwards."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import re
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

from turbo._fields import INT_MAX
from turbo.errors import DeviceError, Error
from turbo.files import typed_path
from turbo.serve.recipe import Recipe
from turbo.serve.replicas import cluster, deployment
from turbo.serve.replicas.fleet import Fleet, watched_fleet
from turbo.serve.replicas.front import Front
from turbo.serve.replicas.placement import Share, share_of, this_machine
from turbo.serve.server import stop_on_signals, until

logger = logging.getLogger(__name__)

_OWN_CONNECTIONS = 64  # to a replica, for probes and metrics
_RELEASE_SECONDS = 10  # for Ray to count a deleted replica's resources as free


def run_replicas(
    recipe: Recipe, count: int, address: str | None, listener: socket.socket, serve: Callable[[Front], Awaitable[None]]
) -> None:
    """Calls `serve` once every replica is up. With no `address`, Ray runs on this machine alone."""
    for name in ("ray", "ray.serve"):
        logging.getLogger(name).setLevel(logging.ERROR)
    key = secrets.token_hex(32)
    # While this process holds the port no other has this name, so what bears it is left from one that was killed.
    prefix = re.sub(r"[^\w.]", "-", "turbo-{}-{}-{}-".format(socket.gethostname(), *listener.getsockname()))
    with _on_this_machine(recipe, count) if address is None else _on_cluster(recipe, count, address, prefix) as share:
        try:
            applications = deployment.deploy(prefix, count, _for_replica(recipe), share, key)
            asyncio.run(_run_front(recipe, applications, key, serve))
        finally:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            deployment.clean_up(prefix)


@contextlib.contextmanager
def _on_this_machine(recipe: Recipe, count: int) -> Iterator[Share]:
    machine = this_machine(recipe.engine, count)
    share = share_of(recipe.engine, count, [machine], has_gpus=bool(machine.gpus))
    with cluster.local_ray(machine):
        yield share


@contextlib.contextmanager
def _on_cluster(recipe: Recipe, count: int, address: str, prefix: str) -> Iterator[Share]:
    with cluster.joined_ray(address):
        deadline = time.monotonic() + _RELEASE_SECONDS * deployment.remove(prefix)
        share = None
        while not share:
            try:
                share = share_of(recipe.engine, count, cluster.free_machines(), has_gpus=cluster.has_gpus())
            except DeviceError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.5)
        yield share


def _for_replica(recipe: Recipe) -> Recipe:
    """A replica has another working folder, and no client but the front."""
    model = str(typed_path(recipe.model)) if os.path.exists(recipe.model) else recipe.model  # noqa: PTH110
    connections = min(recipe.server.max_connections + _OWN_CONNECTIONS, INT_MAX)
    server = dataclasses.replace(recipe.server, max_connections=connections, allow_terminate_by_client=False)
    return recipe._replace(model=model, server=server)


async def _run_front(
    recipe: Recipe, applications: Sequence[deployment.Application], key: str, serve: Callable[[Front], Awaitable[None]]
) -> None:
    async with watched_fleet(len(applications), key) as fleet:
        front = Front(fleet, recipe.server)
        stop_on_signals(front)
        following = asyncio.gather(*map(deployment.Application.follow, applications, fleet.replicas))
        following.add_done_callback(lambda _: front.stop())  # only by a fault, which is raised below
        try:
            await until(lambda: front.stopping or _have_started(fleet))
            if not front.stopping:
                _compare_contexts(fleet)
                await serve(front)
        finally:
            following.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await following


def _have_started(fleet: Fleet) -> bool:
    for replica in fleet.replicas:
        if replica.failure:
            raise Error(f"replica {replica.number} cannot start: {replica.failure}")
    return fleet.up == fleet.replicas


def _compare_contexts(fleet: Fleet) -> None:
    lengths = {replica.post.session_len for replica in fleet.replicas if replica.post}
    if len(lengths) > 1:
        advice = f"--session-len {min(lengths)} makes them alike"
        logger.warning("the replicas' contexts differ, so where a long reply is cut depends on its replica: %s", advice)
