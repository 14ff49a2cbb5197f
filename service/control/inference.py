"""Describes the route table for the OpenAPI schema and for 405s. The gateway answers these routes before routing."""

import re
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query

from modelpool.service.dialects.call import Call
from modelpool.service.dialects.native import NativeCall
from modelpool.service.dialects.routes import ROUTES
from modelpool.service.formats.schemas import PredictReply, PredictRequest
from modelpool.service.formats.tables.forms import FILE_TYPES

router = APIRouter(tags=["Inference"])
BINARY = {"schema": {"type": "string", "format": "binary"}}
_ARRAYS = {"application/x-npy": BINARY, "application/x-npz": BINARY} | {kind.decode(): BINARY for kind in FILE_TYPES}
_IMAGES = {f"image/{kind}": BINARY for kind in ("jpeg", "png", "webp")}
_AUDIO = {f"audio/{kind}": BINARY for kind in ("wav", "flac", "mpeg", "ogg")}


def _native(
    body: PredictRequest,
    model: str | None = None,
    version: str | None = None,
    method: str | None = None,
    session: str | None = None,
    outputs: Annotated[list[str] | None, Query()] = None,
    timeout: float | None = None,
    trace: bool = False,
    truncate: bool | None = None,
    keep: Annotated[list[str] | None, Query()] = None,
    extra_columns: Literal["keep", "ignore"] | None = None,
    decimal: Literal[".", ","] | None = None,
) -> None: ...


def _foreign(body: dict[str, Any]) -> None: ...


for path, dialect, summary in ROUTES:
    names = re.findall(r"\{(\w+)\}", path)
    in_path = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
    bodies = {"requestBody": {"content": _ARRAYS | _IMAGES | _AUDIO}} if issubclass(dialect, NativeCall) else {}
    described: dict[str, Any] = {"endpoint": _foreign}
    if dialect.word_error is not Call.word_error:
        described["responses"] = {status: {"model": dict[str, Any]} for status in ("4XX", "5XX")}
    if dialect is NativeCall:
        described = {"endpoint": _native, "response_model": PredictReply, "responses": {200: {"content": _ARRAYS}}}
    router.add_api_route(
        path,
        methods=["POST"],
        name="infer",
        description=summary,
        openapi_extra={"parameters": in_path, **bodies},
        **described,
    )
