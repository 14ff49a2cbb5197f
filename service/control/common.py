"""Parameters that many routes take."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.service.formats.json_reader import JsonDocument, plain
from modelpool.service.inference.state import Service
from modelpool.service.transports.http.asgi import EXCHANGE, AsgiExchange
from modelpool.service.transports.http.gateway import Gateway

Subject = TypeVar("Subject")


def gateway_and_exchange(request: Request) -> tuple[Gateway, AsgiExchange]:
    return request.app.gateway, request.scope[EXCHANGE]


async def _service(request: Request) -> Service:
    return gateway_and_exchange(request)[0].service


TheService = Annotated[Service, Depends(_service)]


async def _version(request: Request, asked: Annotated[str | None, Query(alias="version")] = None) -> str | None:
    version: str | None = request.path_params.get("version", asked)
    return version


Version = Annotated[str | None, Depends(_version)]
"""From the path on routes that have it there, and otherwise from the query."""
VERSION_IN_PATH = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": {"type": "string"}}]}


async def _lease(service: TheService, name: str, version: Version) -> AsyncIterator[LoadedVersion]:
    async with service.repository.model(name).lend(version) as servable:
        yield servable


Leased = Annotated[LoadedVersion, Depends(_lease, scope="function")]
"""The named model version, which stays loaded until the route returns."""


async def _check_admin(request: Request) -> None:
    gateway, exchange = gateway_and_exchange(request)
    gateway.keys.check_admin(exchange.headers)


ADMIN_ONLY = Depends(_check_admin)


async def read_fields(request: Request, *names: str) -> dict[str, Any]:
    """A small JSON body, which may be empty, and may have only these fields."""
    gateway, exchange = gateway_and_exchange(request)
    document = JsonDocument((await gateway.uploads.read(exchange.next_chunk, exchange)).strip() or b"{}")
    return {name: plain(node) for name, node in document.fields(document.root, "the body", frozenset(names)).items()}


def refusal_of(check: Callable[[Subject], object], subject: Subject) -> str | None:
    """What a request would be told, so that a page can say it first."""
    try:
        check(subject)
    except ModelpoolError as error:
        return str(error)
    return None
