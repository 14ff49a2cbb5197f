"""Status and metadata, as TensorFlow Serving and KServe give them."""

from typing import Any

from fastapi import APIRouter, Response

from modelpool.runtime.core.errors import NotReadyError
from modelpool.runtime.core.specs import TensorSpec
from modelpool.service.control.common import VERSION_IN_PATH, Leased, TheService, Version
from modelpool.service.dialects.v1 import DEFAULT_SIGNATURE

router = APIRouter(prefix="/v1", tags=["TensorFlow Serving and KServe"])

_STATES = {"ready": "AVAILABLE", "loading": "LOADING", "unloading": "UNLOADING"}
_TYPES = {"float16": "half", "float32": "float", "float64": "double", "bytes": "string"}


@router.get("/models")
async def model_names(service: TheService) -> dict[str, Any]:
    """KServe's `models` and OpenAI's `data`, together."""
    names = sorted(service.repository.models)
    return {"models": names, "object": "list", "data": [*map(_for_openai, names)]}


@router.get("/models/{name}/versions/{version}", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}")
async def model_status(service: TheService, response: Response, name: str, version: Version) -> dict[str, Any]:
    """KServe's fields and TensorFlow Serving's, together. A model that has failed gets 503."""
    model, refusal = service.repository.model(name), None
    try:
        model.check_ready(version)
    except NotReadyError as error:
        refusal = {"error": str(error), "code": "not_ready"}
    rows = [row for row in model.status() if version in (None, row.version)]
    statuses = [
        {
            "version": row.version or "0",
            "state": _STATES.get(row.state, "END"),
            "status": {"error_code": "UNKNOWN" if row.error else "OK", "error_message": row.error or ""},
        }
        for row in rows
    ]
    status = {"name": model.name, "ready": refusal is None, "model_version_status": statuses, **_for_openai(model.name)}
    if refusal and rows and rows[0].state == "failed":
        response.status_code = 503
        return status | refusal
    return status


@router.get("/models/{name}/versions/{version}/metadata", openapi_extra=VERSION_IN_PATH)
@router.get("/models/{name}/metadata")
async def signatures(servable: Leased) -> dict[str, Any]:
    """Each method is a signature."""
    described = {
        DEFAULT_SIGNATURE if method is servable.info.method() else name: {
            "inputs": {spec.name: _tensor_info(spec) for spec in method.inputs},
            "outputs": {spec.name: _tensor_info(spec) for spec in method.outputs},
            "method_name": "tensorflow/serving/predict",
        }
        for name, method in servable.info.methods.items()
    }
    return {
        "model_spec": {"name": servable.name, "signature_name": "", "version": servable.version},
        "metadata": {"signature_def": {"signature_def": described}},
    }


def _for_openai(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": 0, "owned_by": "modelpool"}


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    axes = [{"size": str(size), "name": ""} for size in spec.tensor_shape or ()]
    return {
        "dtype": f"DT_{_TYPES.get(spec.dtype, spec.dtype).upper()}",
        "tensor_shape": {"dim": axes, "unknown_rank": spec.tensor_shape is None},
        "name": spec.name,
    }
