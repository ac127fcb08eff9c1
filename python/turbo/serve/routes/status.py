"""What the server says of itself: its model, health and metrics."""

import time
from typing import Any

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from turbo.serve.errors import ApiError
from turbo.serve.host import SHUTTING_DOWN
from turbo.serve.service import Service, TheService
from turbo.serve.wire import json_response

router = APIRouter()

_STARTED = int(time.time())


@router.get("/v1/models")
async def models(service: TheService) -> Response:
    return json_response({"object": "list", "data": [_card(service)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: TheService) -> Response:
    if not name:  # the list, with a slash after it
        return await models(service)
    service.check_model(name)
    return json_response(_card(service))


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: TheService) -> Response:
    """200 while the forward loop runs and requests are taken, however many wait. Otherwise 503."""
    problem = service.fault() or (service.stopping and SHUTTING_DOWN)
    if problem:
        return json_response({"status": "unhealthy", "message": problem}, 503)
    now = service.engine.stats()
    return json_response({"status": "healthy", "message": f"{now.running} requests are running and {now.waiting} wait"})


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    if service.config.disable_metrics:
        raise ApiError(404, "the server was started with --disable-metrics")
    service.metrics.refresh()
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "turbo",
        "root": service.name,
        "parent": None,
        "permission": [],
        "max_model_len": service.session_len,
    }
