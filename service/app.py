"""The FastAPI app."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, NoReturn, cast

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from modelpool.runtime.errors import InvalidInputError, NotFoundError, quote, unknown
from modelpool.service.codecs.dialects import unsupported_feature
from modelpool.service.errors import MethodNotAllowedError
from modelpool.service.gateway import Gateway
from modelpool.service.origins import HOSTS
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
        for routes in (predict, models, traces, memory, admin, training, health, v2, v1, docs, console):
            self.include_router(routes.router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hosts = scope.setdefault(HOSTS, [])
        hosts += filter(None, (scope.get("app"), self))
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """The gateway goes inside the middleware that a user has added, which then sees every request."""
        added, self.user_middleware = self.user_middleware, [*self.user_middleware, Middleware(self._gateway)]
        try:
            return super().build_middleware_stack()
        finally:
            self.user_middleware = added

    def unwrapped(self) -> ASGIApp:
        """For our own server, which has no middleware to run first."""
        self.middleware_stack = cast(Any, super().build_middleware_stack()).app  # errors must reach the gateway
        return self._gateway(super().__call__)

    def _gateway(self, app: ASGIApp) -> ASGIApp:
        return Gateway(self.state.service, app).handle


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
