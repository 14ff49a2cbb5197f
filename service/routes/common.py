"""Parameters that many routes take."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import Depends, Query, Request

from modelpool.runtime.repository.deployment import Deployment
from modelpool.service.codecs.json_reader import JsonDocument, plain
from modelpool.service.exchange import EXCHANGE
from modelpool.service.state import Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _version(request: Request, asked: Annotated[str | None, Query(alias="version")] = None) -> str | None:
    version: str | None = request.path_params.get("version", asked)
    return version


Version = Annotated[str | None, Depends(_version)]
"""From the path on routes that have it there, and otherwise from the query."""
VERSION_IN_PATH = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}]}


async def _lease(service: TheService, name: str, version: Version) -> AsyncIterator[Deployment]:
    with await service.repository.model(name).find(version) as deployment:
        yield deployment


Leased = Annotated[Deployment, Depends(_lease, scope="function")]
"""The named model version, which stays loaded until the route returns."""


async def _check_admin(service: TheService, request: Request) -> None:
    service.keys.check_admin(request.scope[EXCHANGE])


ADMIN_ONLY = Depends(_check_admin)


async def read_fields(service: Service, request: Request, *names: str) -> dict[str, Any]:
    """A small JSON body, which may be empty, and may have only these fields."""
    document = JsonDocument((await service.uploads.read(request.scope[EXCHANGE])).strip() or b"{}")
    return {name: plain(node) for name, node in document.fields(document.root, "the body", frozenset(names)).items()}
