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
