"""Loading and unloading by hand."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.service.control.common import ADMIN_ONLY, TheService, read_fields
from modelpool.service.formats.schemas import ModelList

router = APIRouter(tags=["Admin"], dependencies=[ADMIN_ONLY])


async def _version(request: Request, version: str | None = None) -> str | None:
    """From the query or the body. Passing over a misspelt one would load or unload the whole model."""
    for name in request.query_params.keys() - {"version"}:
        if name.lower().startswith("v"):
            raise InvalidInputError(unknown("query parameter", name, ["version"]))
    if (given := (await read_fields(request, "version")).get("version")) is None:
        return version
    if type(given) not in (int, str):
        raise InvalidInputError(f'"version" must be a whole number, got {quote(given)}')
    if version not in (None, str(given)):
        raise InvalidInputError(f'"version" is given as both {quote(version)} and {quote(given)}')
    return str(given)


Version = Annotated[str | None, Depends(_version)]


@router.post("/models/{name}/load")
async def load(service: TheService, name: str, version: Version) -> ModelList:
    """Load a model as it is on disk now. `version`, in the query or a JSON body, loads that one too."""
    return ModelList.model_validate({"models": (await service.repository.load(name, version)).status()})


@router.post("/models/{name}/unload")
async def unload(service: TheService, name: str, version: Version) -> ModelList:
    """Free a model, or one version, after its last request. It stays unloaded until `load` or a restart."""
    return ModelList.model_validate({"models": (await service.repository.unload(name, version)).status()})
