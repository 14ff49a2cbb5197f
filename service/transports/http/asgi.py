"""The ASGI entry point, for large and streamed bodies, for every other route, and for an app that a user runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelpool.service.dialects.call import Headers
from modelpool.service.dialects.routes import Match, match_route
from modelpool.service.errors import CallerLeftError
from modelpool.service.observers.record import CALLER_LEFT
from modelpool.service.transports.http.exchange import Exchange
from modelpool.service.transports.http.gateway import Gateway

EXCHANGE = "modelpool.exchange"
"""Where FastAPI's routes find the Exchange in their scope."""
CORS = "modelpool.cors"


class AsgiExchange(Exchange):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, client = scope["path"].removeprefix(scope.get("root_path", "")), scope.get("client") or (None,)
        super().__init__(scope["method"], path, scope["query_string"], dict(scope["headers"]), client[0])
        self.cors = scope.get(CORS, ())
        self._receive, self._send = receive, send
        self._unsent: deque[Message] = deque()
        self._has_news, self._is_whole = asyncio.Event(), False
        self._resume: Callable[[], None] | None = None

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        if not self._is_whole:
            self.send_part([(b"content-length", b"%d" % len(body)), *headers], body, True, status)

    def send_part(self, headers: Headers | None, body: bytes, is_last: bool, status: int = 200) -> None:
        if headers is not None:
            self._unsent.append({"type": "http.response.start", "status": status, "headers": headers})
        self._unsent.append({"type": "http.response.body", "body": body, "more_body": not is_last})
        self._is_whole = is_last
        self._has_news.set()

    def when_ready(self, resume: Callable[[], None]) -> None:
        if self._unsent:
            self._resume = resume
        else:
            resume()

    async def next_chunk(self) -> tuple[bytes, bool]:
        """A part of the body, and whether more follow."""
        message = await self._receive()
        if message["type"] != "http.request":
            raise CallerLeftError
        return message.get("body", b""), message.get("more_body", False)

    async def pass_on(self, message: Message) -> None:
        """The ASGI `send` for FastAPI's routes. It notes the status, and adds our headers."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = self.with_own_headers(message.get("headers", ()))
        await self._send(message)

    async def flush(self) -> None:
        while self._unsent:
            await self._send(self._unsent[0])
            self._unsent.popleft()
        if resume := self._resume:
            self._resume = None
            resume()

    async def wait_for_reply(self) -> None:
        """Sends a stream's parts until the reply is whole, or the client has gone. Call it after the body is read."""
        if self._is_whole:
            return
        left: asyncio.Future[Any] = asyncio.ensure_future(self._receive())
        left.add_done_callback(lambda _: self._has_news.set())
        try:
            while not (self._is_whole or left.done()):
                await self._has_news.wait()
                self._has_news.clear()
                if not self._is_whole:
                    await self.flush()
        finally:
            left.cancel()


async def handle(gateway: Gateway, other_routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    exchange = AsgiExchange(scope, receive, send)
    route = match_route(exchange.path) if exchange.verb == "POST" else None
    exchange.is_inference = route is not None
    try:
        if preflight := gateway.admit(exchange):
            gateway.respond(exchange, preflight)
        elif route:
            await _infer(gateway, exchange, route)
        else:
            verb = "GET" if exchange.verb == "HEAD" else exchange.verb  # the server leaves the body out
            await other_routes({**scope, "method": verb, EXCHANGE: exchange}, receive, exchange.pass_on)
            gateway.close(exchange)
    except Exception as error:
        if exchange.status == CALLER_LEFT:
            gateway.respond(exchange, error)
        else:  # a reply has begun
            gateway.close(exchange)
            raise
    finally:
        gateway.service.byte_budget.set_share(exchange, 0)  # in case we are cancelled
    await exchange.flush()


async def _infer(gateway: Gateway, exchange: AsgiExchange, route: Match) -> None:
    name, version = route[1]
    if (model := gateway.service.repository.models.get(name or "")) and (servable := model.loaded(version)):
        exchange.model = model.name
        servable.check_room()  # before the body is read
    inference = gateway.infer(exchange, route, await gateway.uploads.read(exchange.next_chunk, exchange))
    try:
        await exchange.wait_for_reply()
    finally:
        inference.end(CallerLeftError())
