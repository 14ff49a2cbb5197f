"""What is served, and what each model takes and gives."""

import asyncio
from time import perf_counter

from fastapi import APIRouter, Response

from modelpool.runtime.core.errors import HandlerFailedError, ModelpoolError
from modelpool.runtime.core.job import AwaitedJob
from modelpool.runtime.core.servable import ServableHandle, run_job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.library.samples import guesses
from modelpool.runtime.system.memory import resident_bytes
from modelpool.service.control.common import Leased, TheService
from modelpool.service.formats.json_writer import dumps
from modelpool.service.formats.schemas import Metadata, ModelList, ModelStatus, PredictRequest
from modelpool.service.inference.state import Service

router = APIRouter(tags=["Models"])


@router.get("/models")
async def list_models(service: TheService) -> ModelList:
    """Each served version, the default first, each one that failed, and each candidate."""
    return ModelList(models=[ModelStatus.model_validate(row) for row in service.repository.status()])


@router.get("/models/{name}/meta")
async def metadata(service: TheService, servable: Leased, method: str | None = None) -> Metadata:
    """A model's inputs and outputs, and how it is run."""
    info, main = servable.info, servable.info.method(method)
    memory = await asyncio.to_thread(lambda: servable.memory() | {"resident_bytes": resident_bytes()})
    names = {"name": servable.name, "version": servable.version, "state": "ready", "warning": servable.warning}
    methods = vars(info) | {"inputs": main.inputs, "outputs": main.outputs, "handler": info.handler or None}
    methods |= {"streams": main.streams, "keeps_state": main.keeps_state}
    versions = service.repository.model(servable.name).released_versions()
    return Metadata.model_validate({**methods, **names, **servable.describe(), "versions": versions, "memory": memory})


@router.get("/models/{name}/example", response_model=PredictRequest)
async def example(
    service: TheService, servable: Leased, version: str | None = None, method: str | None = None
) -> Response:
    """A body for `/predict`: the model's example file, or made-up values that have run.

    If it may not work, the header `X-Example-Unchecked` says why.
    """
    spec, doubt = servable.info.method(method), None
    if (inputs := servable.info.examples.get(spec.name)) is None:
        inputs, doubt = await _make_up(service, servable, spec)
    asked = {key: value for key, value in {"version": version, "method": method}.items() if value is not None}
    body = await service.scheduler.compute(lambda: dumps({"model": servable.name, **asked, "inputs": inputs}))
    if len(body) > service.settings.max_body:
        doubt = "as JSON it is over --max-body, so send it as binary"
    headers = {"x-example-unchecked": doubt.encode("unicode_escape").decode()} if doubt else {}
    return Response(body, media_type="application/json", headers=headers)


async def _make_up(service: Service, servable: ServableHandle, method: MethodSpec) -> tuple[Values, str | None]:
    """The first made-up inputs that run, or else the likeliest, with the reason that they don't."""
    tries, refusals = await service.scheduler.compute(lambda: list(guesses(method))), []
    for inputs in tries:
        try:
            await run_job(
                servable.servable,
                AwaitedJob(method.name, inputs, method.select_outputs(None), perf_counter() + servable.limits.timeout),
            )
        except (ModelpoolError, HandlerFailedError) as error:
            refusals.append(str(error) if isinstance(error, ModelpoolError) else "its handler failed")
        else:
            return inputs, None
    remedy = "give the handler's parameters `examples`" if method.is_open_ended else "add an example file"
    return tries[0], f"no made-up values ran, so {remedy}: {refusals[0][:500]}"
