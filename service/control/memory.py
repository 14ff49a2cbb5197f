"""Takes memory back. The bytes are the operating system's figures for the whole server."""

from fastapi import APIRouter

from modelpool.runtime.system.memory import Shrinkage
from modelpool.service.control.common import TheService

router = APIRouter(tags=["Memory"])


@router.post("/models/{name}/shrink")
async def shrink_model(service: TheService, name: str, version: str | None = None) -> Shrinkage:
    """Free one model's scratch memory and idle clones. It stays ready."""
    model = service.repository.model(name)
    chosen = model.servables() if version is None else [model.find_loaded(version)]
    return await service.shrinker.shrink(chosen)


@router.post("/shrink")
async def shrink_all(service: TheService) -> Shrinkage:
    """Free every model's scratch memory and idle clones."""
    return await service.shrinker.shrink(service.repository.servables())
