"""Fine-tuning: jobs, and their candidates."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field, model_validator

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, ModelpoolError, quote, unknown
from modelpool.runtime.lifecycle.model import ServedModel
from modelpool.runtime.lifecycle.releasing import Releases
from modelpool.runtime.releases.candidates import check_trainable, record_of
from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.service.control.common import ADMIN_ONLY, TheService, gateway_and_exchange, refusal_of
from modelpool.service.control.inference import BINARY
from modelpool.service.formats.schemas import Candidate, CandidateList, Job, JobList

router = APIRouter(tags=["Training"], dependencies=[ADMIN_ONLY])
_DATA: dict[str, Any] = {
    "requestBody": {"content": {"application/x-npz": BINARY, "application/json": {"schema": {"type": "object"}}}}
}


class TrainingQuery(TrainingOptions):
    version: str | None = Field(None, description="The version to start from. Default: the served one.")

    @model_validator(mode="before")
    @classmethod
    def _suggest_the_nearest_name(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in cls.model_fields:
                raise InvalidInputError(unknown("query parameter", name, cls.model_fields))
        return given


@router.post("/models/{name}/train", status_code=202, openapi_extra=_DATA)
async def train(
    service: TheService, request: Request, response: Response, name: str, asked: Annotated[TrainingQuery, Query()]
) -> Job:
    """Start to train a candidate. The body is the data: an .npz or JSON with the inputs, and `labels` or `targets`."""
    model = service.repository.model(name)
    async with model.lend(asked.version) as parent:
        on_disk = model.listing.versions.get(int(parent.version))
    if on_disk is None:
        raise ConflictError(f"the files of model {quote(model.name)} are gone, or can't be read")
    options = TrainingOptions(**asked.model_dump(exclude={"version"}))
    gateway, exchange = gateway_and_exchange(request)
    save = partial(gateway.uploads.save, exchange.next_chunk, exchange, service.settings.max_training_data)
    job = await service.jobs.start(
        on_disk, options, save, exchange.headers.get(b"content-encoding", b"identity").lower()
    )
    if await request.is_disconnected():  # the caller gave up during the check, and will never learn the job's id
        await service.jobs.stop()
    response.headers["location"] = f"../../jobs/{job.id}"
    return job


@router.get("/jobs")
async def list_jobs(service: TheService) -> JobList:
    """The latest jobs, newest first."""
    return JobList(jobs=service.jobs.newest_first())


@router.get("/jobs/{id}")
async def get_job(service: TheService, id: str) -> Job:
    """A job's progress and loss curve, and at the end its candidate's version."""
    return service.jobs.get(id)


@router.delete("/jobs/{id}")
async def cancel_job(service: TheService, id: str) -> Job:
    """Stop a running job. It leaves nothing behind."""
    return await service.jobs.cancel(id)


@router.get("/models/{name}/candidates")
async def list_candidates(service: TheService, name: str) -> CandidateList:
    """The versions that wait to be promoted, newest first, each with its changes and the record of its training."""
    listing = (model := service.repository.model(name)).listing
    files = [listing.versions[number] for number in sorted(listing.candidates, reverse=True)]
    found = CandidateList(candidates=[await _candidate(service.releases, model, file) for file in files])
    if listing.versions:
        found.refusal = await asyncio.to_thread(refusal_of, check_trainable, listing.versions[max(listing.versions)])
    return found


async def _candidate(releases: Releases, model: ServedModel, file: StoredVersion) -> Candidate:
    version, training = str(file.number), await asyncio.to_thread(record_of, file)
    try:
        changes = await releases.changes(model, file.number)
    except ModelpoolError as error:
        return Candidate(version=version, training=training, error=str(error))
    texts, breaks = [change.text for change in changes], any(change.breaks for change in changes)
    return Candidate(version=version, training=training, changes=texts, needs_force=breaks)
