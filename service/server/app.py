"""The FastAPI app."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import NoReturn

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from modelpool.runtime.core.errors import InvalidInputError, NotFoundError, quote, unknown
from modelpool.service.control import (
    admin,
    console,
    docs,
    health,
    inference,
    memory,
    models,
    releases,
    sessions,
    traces,
    training,
    v1,
    v2,
)
from modelpool.service.dialects.routes import unsupported_feature
from modelpool.service.errors import MethodNotAllowedError
from modelpool.service.formats.schemas import Error
from modelpool.service.inference.state import Service
from modelpool.service.settings import Settings, read_settings
from modelpool.service.transports.http import asgi
from modelpool.service.transports.http.gateway import Gateway
from modelpool.service.transports.http.origins import cors_middleware


def create_app(*sources: str | os.PathLike[str], settings: Settings | None = None) -> FastAPI:
    """An app that serves the sources, or the demo model if there are none. Settings default to the environment's.

    It loads its models at start-up or, when mounted in another app, on its first request.
    """
    return App(partial(Service, [os.fspath(source) for source in sources], settings or read_settings()))


class App(FastAPI):
    def __init__(self, make_service: Callable[[], Service]) -> None:
        self._make_service = make_service
        self.gateway = Gateway(make_service())
        super().__init__(
            title="modelpool",
            version=version("modelpool"),
            lifespan=_lifespan,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            # The gateway checks keys. This only gives /docs its Authorize button.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if self.gateway.keys.in_use else [],
            responses={status: {"model": Error, "description": "An error"} for status in ("4XX", "5XX")},
            exception_handlers={HTTPException: _translate_routing, RequestValidationError: _translate_validation},
        )
        for routes in (
            inference,
            sessions,
            models,
            traces,
            memory,
            admin,
            releases,
            training,
            health,
            v2,
            v1,
            docs,
            console,
        ):
            self.include_router(routes.router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[asgi.CORS] = cors_middleware(send, scope.get("app"), self)
        await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """The gateway goes inside the middleware that a user has added, which then sees every request."""
        ours = Middleware(lambda app: partial(self._through_gateway, app))
        added, self.user_middleware = self.user_middleware, [*self.user_middleware, ours]
        try:
            return super().build_middleware_stack()
        finally:
            self.user_middleware = added

    def start(self) -> asyncio.Task[None] | None:
        if self.gateway.service.closed:  # as when each of a user's tests starts the same app
            self.gateway = Gateway(self._make_service())
        return self.gateway.service.start()

    async def _through_gateway(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await app(scope, receive, send)
            return
        if loading := self.start():  # an app that is mounted in another gets no lifespan events
            await asyncio.wait([loading])
        await asgi.handle(self.gateway, app, scope, receive, send)


@asynccontextmanager
async def _lifespan(app: App) -> AsyncIterator[None]:
    app.start()
    yield
    await app.gateway.service.close()


async def _translate_routing(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if feature := unsupported_feature(path):
        raise NotFoundError(f"{quote(feature)} is a part of the protocol that is not supported")
    if error.status_code == 405:
        allowed = (error.headers or {}).get("Allow", "")
        raise MethodNotAllowedError(f"{quote(path)} takes {allowed}, not {request.method}", allowed)
    if error.status_code == 404:
        raise NotFoundError(unknown("route", path, request.app.openapi()["paths"]))
    if error.status_code == 400:
        raise InvalidInputError(error.detail)
    return await http_exception_handler(request, error)  # from a route that a user has added


async def _translate_validation(_: Request, error: RequestValidationError) -> NoReturn:
    problem = error.errors()[0]
    raise InvalidInputError(f"{quote(problem['loc'][-1])}: {problem['msg']}, got {quote(problem.get('input'))}")
