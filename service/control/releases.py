"""Releasing a version: push, shadow, canary, promote, roll back and discard."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from modelpool.runtime.core.errors import quote
from modelpool.runtime.releases.unpacking import code_in, unpack
from modelpool.service.control.common import ADMIN_ONLY, TheService, gateway_and_exchange, refusal_of
from modelpool.service.control.inference import BINARY
from modelpool.service.errors import ForbiddenError
from modelpool.service.formats.schemas import ModelList, Pushed, Release
from modelpool.service.transports.http.uploads import check_digest

router = APIRouter(tags=["Releases"])
Share = Annotated[float, Query(ge=0, le=1, description="Of the requests that name no version. 0 ends the trial.")]
Force = Annotated[bool, Query(description="Go ahead although its changes would break the default's callers.")]
Expected = Annotated[str | None, Query(alias="from", description="Gets 409 unless this version is the default.")]
_UPLOAD: dict[str, Any] = {
    "requestBody": {"content": {"application/x-tar": BINARY, "application/octet-stream": BINARY}}
}


@router.post("/models/{name}/versions", status_code=201, dependencies=[ADMIN_ONLY], openapi_extra=_UPLOAD)
async def push(service: TheService, request: Request, name: str, filename: str | None = None) -> Pushed:
    """Upload a candidate: a tar archive of its folder or, with `filename`, one file. `Content-Digest` is checked."""
    (gateway, exchange), settings = gateway_and_exchange(request), service.settings
    async with service.releases.pushing(name) as draft:
        with (upload := draft.scratch / "upload").open("wb") as file:
            await gateway.uploads.save(
                exchange.next_chunk, exchange, settings.max_push, file, "the upload", "--max-push"
            )
        if digest := request.headers.get("content-digest"):
            await asyncio.to_thread(check_digest, upload, digest)
        await asyncio.to_thread(unpack, upload, filename, draft.folder, settings.max_push)
        if not settings.trust_models and (code := code_in(draft.folder)):
            raise ForbiddenError(f"{quote(code.name)} can run code, so the server needs --trust-models")
        model, version = await service.releases.finish(draft)
    return Pushed(name=model.name, version=str(version), candidate=version in model.listing.candidates)


@router.get("/models/{name}/release")
async def release(service: TheService, name: str) -> Release:
    """The default version, the one on trial, and how the two compare on this server."""
    model = service.repository.model(name)
    trial = model.experiment.report() | {"state": model.trial_state()} if model.experiment else None
    default = model.default.version if model.default else model.status()[0].version
    candidates = [str(number) for number in sorted(model.listing.candidates)]
    refusal = refusal_of(service.releases.place_for, model.name)
    earlier = [str(number) for number in sorted(model.listing.released) if str(number) != default]
    withdrawn = [*map(str, await service.releases.withdrawn(model))]
    versions = {"default": default, "candidates": candidates, "others": earlier, "withdrawn": withdrawn}
    return Release.model_validate(versions | {"trial": trial, "refusal": refusal})


@router.post("/models/{name}/versions/{version}/shadow", dependencies=[ADMIN_ONLY])
async def shadow(service: TheService, name: str, version: str, share: Share = 1) -> Release:
    """Run a share of requests on this version too, after the reply, and compare the answers."""
    await service.releases.set_trial(name, version, "shadow", share)
    return await release(service, name)


@router.post("/models/{name}/versions/{version}/canary", dependencies=[ADMIN_ONLY])
async def canary(
    service: TheService, name: str, version: str, share: Share, force: Force = False, expected: Expected = None
) -> Release:
    """Let this version answer a share of requests."""
    await service.releases.set_trial(name, version, "canary", share, force, expected)
    return await release(service, name)


@router.post("/models/{name}/versions/{version}/promote", dependencies=[ADMIN_ONLY])
async def promote(
    service: TheService, name: str, version: str, force: Force = False, expected: Expected = None
) -> ModelList:
    """Make a candidate the default."""
    return ModelList.model_validate(
        {"models": (await service.releases.promote(name, version, force, expected)).status()}
    )


@router.post("/models/{name}/rollback", dependencies=[ADMIN_ONLY])
async def roll_back(service: TheService, name: str, expected: Expected = None) -> ModelList:
    """Withdraw the default version for good. The one before it answers."""
    return ModelList.model_validate({"models": (await service.releases.roll_back(name, expected)).status()})


@router.delete("/models/{name}/candidates/{version}", dependencies=[ADMIN_ONLY])
async def discard(service: TheService, name: str, version: str) -> ModelList:
    """Delete a candidate's files."""
    return ModelList.model_validate({"models": (await service.releases.discard(name, version)).status()})
