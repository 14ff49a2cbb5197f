"""Where a run's time goes."""

from typing import Literal

import orjson
from fastapi import APIRouter, Response
from pydantic import TypeAdapter

from modelpool.runtime.core.tracing import Trace
from modelpool.service.control.common import Leased, TheService
from modelpool.service.formats.schemas import Plan, TraceList

router = APIRouter(tags=["Traces"])


@router.get("/models/{name}/plan", response_model=Plan)
async def plan(servable: Leased, method: str | None = None) -> Response:
    """The operators that run after the engine's optimisation, in order, each with its share of a warm-up run."""
    operators = await servable.plan(servable.info.method(method))
    return Response(orjson.dumps({"operators": operators}), media_type="application/json")


@router.get("/models/{name}/traces")
async def list_traces(
    service: TheService, name: str, version: str | None = None, method: str | None = None
) -> TraceList:
    """The model's stored traces, newest first. `"trace": true` in a request makes one."""
    found = await service.traces.summaries(service.repository.model(name).name)
    return TraceList(traces=[one for one in found if version in (None, one.version) and method in (None, one.method)])


@router.get("/traces/{id}", response_model=Trace)
async def get_trace(service: TheService, id: str, format: Literal["json", "chrome"] = "json") -> Response:
    """One trace. `format=chrome` opens in Perfetto."""
    text = await service.traces.get(id)
    if format == "chrome":
        text = await service.scheduler.compute(lambda: orjson.dumps(TypeAdapter(Trace).validate_json(text).to_chrome()))
    return Response(text, media_type="application/json")
