"""The front door. Inference goes straight to its handler, since a FastAPI route costs several times a bare one."""

from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from modelpool.service.codecs.dialects import match_route
from modelpool.service.errors import CallerLeftError
from modelpool.service.exchange import EXCHANGE, Exchange
from modelpool.service.inference import infer
from modelpool.service.logs import log_access
from modelpool.service.state import Service


class Gateway:
    def __init__(self, service: Service, other_routes: ASGIApp) -> None:
        self._service = service
        self._other_routes = other_routes
        self._logs_access = service.settings.access_log

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._other_routes(scope, receive, send)
            return
        service, path, started = self._service, scope["path"], perf_counter()
        if service.loading is None:  # an app that is mounted in another gets no lifespan events
            await service.start()
        if root := scope.get("root_path"):
            path = path.removeprefix(root)
        exchange = Exchange(scope, receive, send)
        headers, route = exchange.headers, match_route(path) if scope["method"] == "POST" else None
        try:
            from_browser = b"origin" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
            if from_browser and not await service.origins.admit(exchange):
                return
            if service.keys.required:
                service.keys.check(exchange, path)
            if route:
                await infer(service, exchange, *route)
            else:
                await self._other_routes({**scope, EXCHANGE: exchange}, receive, exchange.send)
        except CallerLeftError:
            pass
        except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
            await exchange.reply_with_error(error)
        finally:
            if exchange.held_bytes:
                service.uploads.release(exchange)
            if route:
                service.requests[exchange.model].record(exchange.status, perf_counter() - started)
            if self._logs_access:
                log_access(exchange, perf_counter() - started)
