"""Probes and metrics. They wait in no queue."""

import asyncio
from importlib.metadata import version

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from modelpool.runtime.system.memory import resident_bytes
from modelpool.service.control.common import TheService
from modelpool.service.formats.schemas import Health

router = APIRouter(tags=["Health"])


@router.get("/healthz")
async def live() -> Health:
    """The process is up."""
    return Health(status="ok")


@router.get("/health")
@router.get("/ping")
@router.get("/readyz")
async def ready(service: TheService) -> Health:
    """The server can take requests; otherwise 503, with the reason."""
    service.check_ready()
    return Health(status="ready")


@router.get("/version", response_class=PlainTextResponse)
async def server_version() -> str:
    """modelpool's version, where MLflow's server gives its own."""
    return version("modelpool")


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: TheService) -> PlainTextResponse:
    """For Prometheus."""
    text = service.metrics.exposition(await asyncio.to_thread(resident_bytes))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")
