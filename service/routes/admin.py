"""Loading and unloading by hand."""

from fastapi import APIRouter

from modelpool.service.routes.common import ADMIN_ONLY, TheService
from modelpool.service.schemas import ModelList

router = APIRouter(tags=["Admin"], dependencies=[ADMIN_ONLY])


@router.post("/models/{name}/load")
async def load(service: TheService, name: str, version: str | None = None) -> ModelList:
    """Load a model that is under a served source, as it is on disk now. `version` loads that one too."""
    return ModelList.model_validate({"models": (await service.repository.load(name, version)).status()})


@router.post("/models/{name}/unload")
async def unload(service: TheService, name: str, version: str | None = None) -> ModelList:
    """Free a model, or one version, after its last request. It stays unloaded until `load` or a restart."""
    return ModelList.model_validate({"models": (await service.repository.unload(name, version)).status()})
