"""The front door. Inference goes straight to its handler, since a FastAPI route costs several times a bare one."""

from starlette.types import ASGIApp, Receive, Scope, Send

from modelpool.service.codecs.dialects import match_route
from modelpool.service.errors import CallerLeftError
from modelpool.service.exchange import Exchange
from modelpool.service.inference import infer
from modelpool.service.state import Service


class Gateway:
    def __init__(self, service: Service, other_routes: ASGIApp) -> None:
        self._service = service
        self._other_routes = other_routes

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._other_routes(scope, receive, send)
            return
        service, path = self._service, scope["path"]
        if service.loading is None:  # an app that is mounted in another gets no lifespan events
            await service.start()
        if root := scope.get("root_path"):
            path = path.removeprefix(root)
        exchange = Exchange(scope, receive, send)
        try:
            if scope["method"] == "POST" and (route := match_route(path)):
                await infer(service, exchange, *route)
            else:
                await self._other_routes(scope, receive, send)
        except CallerLeftError:
            pass
        except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
            await exchange.reply_with_error(error)
