"""Describes the inference routes for the OpenAPI schema and for 405s. The gateway answers them before routing."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from modelpool.service.schemas import PredictReply, PredictRequest

router = APIRouter(tags=["Inference"])
BINARY = {"schema": {"type": "string", "format": "binary"}}
_NATIVE: dict[str, Any] = {
    "response_model": PredictReply,
    "responses": {200: {"content": {"application/x-npz": BINARY}}},
    "openapi_extra": {"requestBody": {"content": {"application/x-npy": BINARY, "application/x-npz": BINARY}}},
}
Outputs = Annotated[list[str] | None, Query()]


@router.post("/predict", **_NATIVE)
async def predict(
    body: PredictRequest,
    model: str | None = None,
    version: str | None = None,
    method: str | None = None,
    outputs: Outputs = None,
    timeout: float | None = None,
    trace: bool = False,
) -> None:
    """Run a model. `GET /models/{name}/example` gives a body to start from."""


@router.post("/models/{name}/predict", **_NATIVE)
async def predict_with_model(
    body: PredictRequest,
    name: str,
    version: str | None = None,
    method: str | None = None,
    outputs: Outputs = None,
    timeout: float | None = None,
    trace: bool = False,
) -> None:
    """Run the named model."""


_ANY_JSON: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}


@router.post("/v2/models/{name}/infer", openapi_extra=_ANY_JSON)
@router.post("/v1/models/{name}:predict", openapi_extra=_ANY_JSON)
async def infer(name: str) -> None:
    """Run a model with another server's bodies."""


@router.post("/v2/models/{name}/versions/{version}/infer", openapi_extra=_ANY_JSON)
@router.post("/v1/models/{name}/versions/{version}:predict", openapi_extra=_ANY_JSON)
async def infer_with_version(name: str, version: str) -> None:
    """The same, for one version."""


@router.post("/invocations", openapi_extra=_NATIVE["openapi_extra"])
async def invocations(body: PredictRequest) -> None:
    """SageMaker's route. It takes `/predict`'s bodies, and replies as `:predict` does."""
