"""The FastAPI app."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from modelpool.runtime.errors import InvalidInputError, NotFoundError, quote, unknown
from modelpool.service.codecs.dialects import unsupported_feature
from modelpool.service.errors import MethodNotAllowedError
from modelpool.service.gateway import Gateway
from modelpool.service.routes import admin, console, docs, health, memory, models, predict, traces, training, v1, v2
from modelpool.service.schemas import Error
from modelpool.service.settings import Settings, read_settings
from modelpool.service.state import Service


def create_app(*sources: str | os.PathLike[str], settings: Settings | None = None) -> FastAPI:
    """An app that serves the sources, or the demo model if there are none. Settings default to the environment's.

    It loads its models at start-up or, when mounted in another app, on its first request.
    """
    return App(Service([os.fspath(source) for source in sources], settings or read_settings()))


class App(FastAPI):
    def __init__(self, service: Service) -> None:
        super().__init__(
            title="modelpool",
            version=version("modelpool"),
            lifespan=_lifespan,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            # The gateway checks keys. This only gives /docs its Authorize button.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if service.keys.in_use else [],
            responses={status: {"model": Error, "description": "An error"} for status in ("4XX", "5XX")},
            exception_handlers={HTTPException: _translate_routing, RequestValidationError: _translate_validation},
        )
        self.state.service = service
        self.gateway = Gateway(service, super().__call__)
        for routes in (predict, models, traces, memory, admin, training, health, v2, v1, docs, console):
            self.include_router(routes.router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.gateway.handle(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Without the outermost layer, so that errors reach the gateway, which answers them all alike."""
        stack = super().build_middleware_stack()
        return stack.app if isinstance(stack, ServerErrorMiddleware) else stack


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.start()
    yield
    await app.state.service.close()


async def _translate_routing(request: Request, error: HTTPException) -> NoReturn:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if feature := unsupported_feature(path):
        raise NotFoundError(f"{quote(feature)} is a part of the protocol that is not supported")
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "")
        raise MethodNotAllowedError(f"{quote(path)} takes {allowed}, not {request.method}", allowed)
    if error.status_code == 404:
        raise NotFoundError(unknown("route", path, request.app.openapi()["paths"]))
    raise InvalidInputError(error.detail)


async def _translate_validation(_: Request, error: RequestValidationError) -> NoReturn:
    problem = error.errors()[0]
    raise InvalidInputError(f"{quote(problem['loc'][-1])}: {problem['msg']}, got {quote(problem.get('input'))}")
