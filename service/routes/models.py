"""What is served, and what each model takes and gives."""

import asyncio

from fastapi import APIRouter, Response

from modelpool.runtime.memory import resident_bytes
from modelpool.runtime.samples import guesses
from modelpool.service.codecs.json_writer import dumps
from modelpool.service.routes.common import Leased, TheService
from modelpool.service.schemas import (
    LoadInfo,
    MemoryInfo,
    Metadata,
    Method,
    ModelList,
    ModelStatus,
    PoolInfo,
    PredictRequest,
)

router = APIRouter(tags=["Models"])


@router.get("/models")
async def list_models(service: TheService) -> ModelList:
    """Each served version, the default first, each one that failed, and each candidate."""
    return ModelList(models=[ModelStatus.model_validate(row) for row in service.repository.status()])


@router.get("/models/{name}/meta")
async def metadata(service: TheService, deployment: Leased, method: str | None = None) -> Metadata:
    """A model's inputs and outputs, and how it is run."""
    pool, program = deployment.pool, deployment.pool.program
    model, main = pool.model, Method.model_validate(program.method(method))
    scratch, resident = await asyncio.to_thread(lambda: (program.scratch_bytes(), resident_bytes()))
    return Metadata(
        name=deployment.name,
        version=deployment.version,
        versions=service.repository.model(deployment.name).released_versions(),
        state=deployment.state,
        engine=program.engine,
        inputs=main.inputs,
        outputs=main.outputs,
        methods={name: Method.model_validate(spec) for name, spec in program.methods.items()},
        pool=PoolInfo(
            clones=model.clones,
            threads=program.threads,
            shared_weights=program.shares_weights,
            isolated=program.isolated,
            batching=model.batcher.enabled,
            batching_reason=model.batcher.reason,
            inline=model.inline_bytes >= 0,
            cost_ms=model.cost and model.cost * 1e3,
            queued=pool.depth,
            runs=pool.stats.batch_size.count,
            largest_batch=pool.stats.largest_batch,
        ),
        load=LoadInfo(
            verification=program.verification,
            precision=program.precision,
            tuning=model.tuning,
            phases_ms=program.phases_ms,
        ),
        memory=MemoryInfo(weights_bytes=program.weight_bytes, scratch_bytes=scratch, resident_bytes=resident),
        properties=dict(program.properties),
    )


@router.get("/models/{name}/example", response_model=PredictRequest)
async def example(deployment: Leased, version: str | None = None, method: str | None = None) -> Response:
    """A body for `/predict`: the model's example file if it has one, or else made-up values."""
    program = deployment.pool.program
    spec = program.method(method)
    sample = deployment.pool.model.sample if spec is program.method() else None
    asked = {key: value for key, value in {"version": version, "method": method}.items() if value is not None}

    def write() -> bytes:
        return dumps({"model": deployment.name, **asked, "inputs": sample or next(guesses(spec))})

    return Response(await asyncio.to_thread(write), media_type="application/json")
