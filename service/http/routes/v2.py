"""The Open Inference Protocol's routes, all but `infer`."""

from contextlib import suppress
from importlib.metadata import version as package_version
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from modelpool.runtime.errors import InvalidInputError, NotReadyError, quote
from modelpool.runtime.servable import Servable
from modelpool.runtime.specs import TensorSpec
from modelpool.service.codecs.raw_tensors import DATATYPES
from modelpool.service.http.routes.common import ADMIN_ONLY, VERSION_IN_PATH, Leased, TheService, Version, read_fields
from modelpool.service.settings import worded

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
Json = dict[str, Any]

_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "model_repository", "statistics")
_STATES = {"ready": "READY", "loading": "LOADING", "unloading": "UNLOADING"}


@router.get("")
async def server_metadata() -> Json:
    return {"name": "modelpool", "version": package_version("modelpool"), "extensions": _EXTENSIONS}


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
    totals = {"model_stats": [*map(_statistics, service.repository.servables())]}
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
    return {"model_stats": [*map(_statistics, chosen)]}


@router.get("/models/{name}/versions/{version}/ready", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/ready")
async def model_ready(service: TheService, name: str, version: Version) -> JSONResponse:
    try:
        service.repository.model(name).check_ready(version)
    except NotReadyError as error:
        return JSONResponse({"name": name, "ready": False, "error": worded(str(error)), "code": "not_ready"}, 503)
    return JSONResponse({"name": name, "ready": True})


@router.get("/models/{name}/versions/{version}", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}")
async def model_metadata(service: TheService, servable: Leased, method: str | None = None) -> Json:
    spec = servable.method(method)
    inputs, outputs = (
        [{"name": one.name, "datatype": DATATYPES[one.dtype], "shape": _shape(one)} for one in specs]
        for specs in (spec.inputs, spec.outputs)
    )
    return {
        "name": servable.name,
        "versions": service.repository.model(servable.name).released_versions(),
        "platform": servable.engine,
        "inputs": inputs,
        "outputs": outputs,
    }


@router.get("/models/{name}/versions/{version}/config", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/config")
async def configuration(servable: Leased, method: str | None = None) -> Json:
    """The model as Triton would describe it. `dims` leave out the batch axis, if there is one."""
    spec = servable.method(method)

    def tensor(one: TensorSpec) -> Json:
        data_type = "STRING" if one.numpy_dtype.hasobject else DATATYPES[one.dtype]
        return {"name": one.name, "data_type": f"TYPE_{data_type}", "dims": _shape(one)[spec.takes_rows :]}

    return {
        "name": servable.name,
        "platform": servable.engine,
        "backend": servable.engine,
        "max_batch_size": servable.max_batch if spec.takes_rows else 0,
        "input": [tensor(one) | {"optional": one.optional} for one in spec.inputs],
        "output": [*map(tensor, spec.outputs)],
        **(
            {"dynamic_batching": {"max_queue_delay_microseconds": 0}} if servable.describe()["pool"]["batching"] else {}
        ),
    }


@router.post("/repository/index")
async def index(service: TheService, request: Request) -> list[Json]:
    only_ready = (await read_fields(request, "ready")).get("ready") is True
    return [
        {"name": row.name, "state": _STATES.get(row.state, "UNAVAILABLE")}
        | ({"version": row.version} if row.version else {})
        | {"reason": worded(row.error or "") or ("" if row.state in _STATES else row.state)}
        for row in service.repository.status()
        if row.state == "ready" or not only_ready
    ]


@router.post("/repository/models/{name}/load", dependencies=[ADMIN_ONLY])
async def load_model(service: TheService, name: str, request: Request, version: Version) -> Json:
    if parameters := (await read_fields(request, "parameters")).get("parameters"):
        names = list(parameters) if isinstance(parameters, dict) else parameters
        raise InvalidInputError(f"a model loads only from its files, so these parameters are refused: {quote(names)}")
    await service.repository.load(name, version)
    return {}


@router.post("/repository/models/{name}/unload", dependencies=[ADMIN_ONLY])
async def unload_model(service: TheService, name: str, request: Request, version: Version) -> Json:
    parameters = (await read_fields(request, "parameters")).get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.keys() - {"unload_dependents"}:
        raise InvalidInputError(f'the only parameter is "unload_dependents", got {quote(parameters)}')
    await service.repository.unload(name, version)
    return {}


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return (-1,) if spec.tensor_shape is None else spec.tensor_shape


def _statistics(servable: Servable) -> Json:
    stats = servable.stats
    requests, waited = stats.queue_seconds.count, stats.queue_seconds.total
    totals = {
        "success": (stats.answered, stats.answered_seconds),
        "fail": (requests - stats.answered, max(0, waited + stats.run_seconds - stats.answered_seconds)),
        "queue": (requests, waited),
        "compute_infer": (requests, stats.run_seconds),
        **dict.fromkeys(("compute_input", "compute_output"), (requests, 0)),  # perf_analyzer needs equal counts
        **dict.fromkeys(("cache_hit", "cache_miss"), (0, 0)),
    }
    return {
        "name": servable.name,
        "version": servable.version,
        "inference_count": stats.answered_rows if servable.method().takes_rows else stats.answered,
        "execution_count": stats.batch_size.count,
        "inference_stats": {key: {"count": count, "ns": round(time * 1e9)} for key, (count, time) in totals.items()},
    }
