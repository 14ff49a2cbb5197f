"""The Open Inference Protocol's routes, all but `infer`."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from modelpool.runtime.core.errors import NotReadyError
from modelpool.service.control.common import ADMIN_ONLY, VERSION_IN_PATH, Leased, TheService, Version, read_fields
from modelpool.service.inference import open_inference

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
Json = dict[str, Any]


@router.get("")
async def server_metadata() -> Json:
    return open_inference.server_metadata()


@router.get("/health/live")
async def server_live() -> Json:
    return {"live": True}


@router.get("/health/ready")
async def server_ready(service: TheService) -> Json:
    service.check_ready()
    return {"live": True, "ready": True}  # the specification shows one key, and KServe's client reads the other


@router.get("/models/stats")
async def all_statistics(service: TheService) -> Json:
    """If a model is named `stats`, this is its metadata too."""
    totals = open_inference.statistics(service.repository.servables())
    if "stats" in service.repository.models:
        with suppress(NotReadyError):
            async with service.repository.model("stats").lend(None) as servable:
                return totals | await model_metadata(service, servable)
    return totals


@router.get("/models/{name}/versions/{version}/stats", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/stats")
async def statistics(service: TheService, servable: Leased, version: Version) -> Json:
    """Totals since each version loaded. Decoding and encoding are not timed, and show as 0."""
    chosen = [servable] if version else service.repository.model(servable.name).servables()
    return open_inference.statistics(chosen)


@router.get("/models/{name}/versions/{version}/ready", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/ready")
async def model_ready(service: TheService, name: str, version: Version) -> JSONResponse:
    try:
        service.repository.model(name).check_ready(version)
    except NotReadyError as error:
        return JSONResponse({"name": name, "ready": False, "error": str(error), "code": "not_ready"}, 503)
    return JSONResponse({"name": name, "ready": True})


@router.get("/models/{name}/versions/{version}", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}")
async def model_metadata(service: TheService, servable: Leased, method: str | None = None) -> Json:
    return open_inference.model_metadata(service, servable, method)


@router.get("/models/{name}/versions/{version}/config", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/config")
async def configuration(servable: Leased, method: str | None = None) -> Json:
    """The model as Triton would describe it. `dims` leave out the batch axis, if there is one."""
    return open_inference.configuration(servable, method)


@router.post("/repository/index")
async def index(service: TheService, request: Request) -> list[Json]:
    return open_inference.index(service, (await read_fields(request, "ready")).get("ready") is True)


@router.post("/repository/models/{name}/load", dependencies=[ADMIN_ONLY])
async def load_model(service: TheService, name: str, request: Request, version: Version) -> Json:
    await open_inference.load(service, name, version, (await read_fields(request, "parameters")).get("parameters"))
    return {}


@router.post("/repository/models/{name}/unload", dependencies=[ADMIN_ONLY])
async def unload_model(service: TheService, name: str, request: Request, version: Version) -> Json:
    parameters = (await read_fields(request, "parameters")).get("parameters") or {}
    await open_inference.unload(service, name, version, parameters)
    return {}
