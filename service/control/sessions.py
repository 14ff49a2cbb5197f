"""Opens and closes sessions."""

from fastapi import APIRouter, Request, Response

from modelpool.service.control.admin import Version
from modelpool.service.control.common import TheService, gateway_and_exchange
from modelpool.service.formats.schemas import OpenedSession

router = APIRouter(tags=["Sessions"])


@router.post("/models/{name}/sessions")
async def open_session(service: TheService, request: Request, name: str, version: Version) -> OpenedSession:
    """Open a session. Requests that give its id, as `session` or as the header `X-Session`, run with its state."""
    async with (model := service.repository.model(name)).lend(version) as loaded:
        session = model.sessions.open(loaded, _owner(request))
    return OpenedSession(session=session.id, version=loaded.version)


@router.delete("/models/{name}/sessions/{id}", status_code=204)
async def close_session(service: TheService, request: Request, name: str, id: str) -> Response:
    """Close a session, after the requests that it has."""
    service.repository.model(name).sessions.find(_owner(request), id).close()
    return Response(status_code=204)


def _owner(request: Request) -> bytes:
    gateway, exchange = gateway_and_exchange(request)
    return gateway.keys.owner(exchange.headers)
