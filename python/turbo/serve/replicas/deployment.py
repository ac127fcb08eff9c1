"""The replicas as applications of Ray Serve: deployed, followed for the fleet, and removed."""

import asyncio
import contextlib
import logging
import threading
import time
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from turbo.errors import Error
from turbo.serve.recipe import Recipe
from turbo.serve.replicas.fleet import ANSWER_SECONDS, Replica
from turbo.serve.replicas.placement import Share
from turbo.serve.replicas.worker import REPORT_SECONDS, Report, Worker

logger = logging.getLogger(__name__)

_RAY_ERRORS = (RayError, RayServeException, asyncio.TimeoutError, TimeoutError)
_PLACEMENT_SECONDS = 300  # for a first process to run, before it loads anything
_HEALTH_SECONDS = 30  # three in a row end a replica. The front avoids it long before, and a reload is dear.
_REMOVAL_SECONDS = 90


class Application:
    """Each replica is an application of its own, which gives it a number that outlives its process, and a handle."""

    def __init__(self, name: str, handle: DeploymentHandle[Any]) -> None:
        self._name, self._handle = name, handle
        self._call: asyncio.Future[Report] | None = None

    async def follow(self, replica: Replica) -> None:
        """Tells the fleet of each process that Serve starts, and of why one could not."""
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        last: Report | None = None
        while True:
            if report := await self._report():
                _pass_on(report, last, replica)
                last = report
            elif not replica.up:
                overdue = not last and time.monotonic() > deadline
                if failure := await asyncio.to_thread(self._failure, overdue):
                    replica.failed(failure)
            await asyncio.sleep(REPORT_SECONDS)

    async def _report(self) -> Report | None:
        """A call that is slow stays open for the next time. Serve holds one until there is a process to take it."""
        with contextlib.suppress(*_RAY_ERRORS):
            self._call = call = self._call or asyncio.ensure_future(self._handle.report.remote())
            await asyncio.wait([call], timeout=ANSWER_SECONDS)
            if call.done():
                self._call = None
                return None if call.cancelled() else call.result()
        return None

    def _failure(self, overdue: bool) -> str | None:
        try:
            status = serve.status().applications.get(self._name)
        except _RAY_ERRORS:
            return None
        if not status:
            return f"Ray Serve's application {self._name} has been deleted"
        message = "\n".join(deployment.message for deployment in status.deployments.values()).strip() or status.message
        if status.status == "DEPLOY_FAILED":
            return f"Ray could not start its process (has every machine this version of turbo?): {message}"
        return f"Ray has not got it running in {_PLACEMENT_SECONDS} s: {message}" if overdue else None


def _pass_on(report: Report, last: Report | None, replica: Replica) -> None:
    for level, line in report.log:
        logger.log(level, "replica %d: %s", replica.number, line)
    replica.found(report.post)
    if report.failure:
        replica.failed(report.failure)
    elif last and last.process != report.process and not (last.post or last.failure):
        replica.failed(f"its process on {last.process[0]} died or froze as it loaded: is that machine out of memory?")


def deploy(prefix: str, count: int, recipe: Recipe, share: Share, key: str) -> list[Application]:
    """Returns without waiting for the replicas. The applications' names begin with `prefix`."""
    deployment = serve.deployment(
        Worker,
        name="replica",
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        health_check_period_s=1,
        health_check_timeout_s=_HEALTH_SECONDS,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,  # the front has drained them
        graceful_shutdown_timeout_s=5,
        logging_config={"enable_access_log": False},
    )
    worker = deployment.bind(recipe._replace(engine=share.engine), key, logger.getEffectiveLevel())
    targets = [serve.RunTarget(worker, f"{prefix}{number}", route_prefix=None) for number in range(count)]
    try:
        serve.start(proxy_location="Disabled")
        handles = serve.run_many(targets, wait_for_applications_running=False)
    except _RAY_ERRORS as cause:
        raise Error(f"cannot deploy the replicas on Ray Serve: {cause}") from None
    return [Application(target.name, handle) for target, handle in zip(targets, handles, strict=True)]


def remove(prefix: str) -> bool:
    """Deletes the applications, and returns whether there were any."""
    names = [name for name in serve.status().applications if name.startswith(prefix)]
    for blocking in (False, True):  # all stop at once
        for name in names:
            serve.delete(name, _blocking=blocking)
    return bool(names)


def clean_up(prefix: str) -> None:
    """Also ends Serve itself, unless it has other work. It gives up on a cluster that no longer answers."""
    done = threading.Event()

    def work() -> None:
        with contextlib.suppress(*_RAY_ERRORS):
            remove(prefix)
            if not (status := serve.status()).applications and not status.proxies:
                serve.shutdown()
            done.set()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(_REMOVAL_SECONDS)
    if not done.is_set():
        logger.error("Ray Serve did not remove the applications %s*, whose replicas may still be running", prefix)
