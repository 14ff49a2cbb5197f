"""Probes. They wait in no queue."""

from fastapi import APIRouter

from modelpool.service.routes.common import TheService
from modelpool.service.schemas import Health

router = APIRouter(tags=["Health"])


@router.get("/healthz")
async def live() -> Health:
    """The process is up."""
    return Health(status="ok")


@router.get("/readyz")
async def ready(service: TheService) -> Health:
    """The server can take requests; otherwise 503, with the reason."""
    service.repository.check_ready(service.settings.strict_readiness)
    return Health(status="ready")
