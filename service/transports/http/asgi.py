"""The ASGI entry point, for large and streamed bodies, for every other route, and for an app that a user runs."""

import asyncio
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
        self.reply: asyncio.Future[tuple[int, Headers, bytes]] = asyncio.get_running_loop().create_future()
        self._receive, self._send = receive, send

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        if not self.reply.done():
            self.reply.set_result((status, headers, body))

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
        if self.reply.done():
            status, headers, body = self.reply.result()
            headers = [(b"content-length", b"%d" % len(body)), *headers]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self._send({"type": "http.response.body", "body": body})

    async def wait_for_reply(self) -> None:
        """Returns once there is a reply, or the client has disconnected. Call it after the body is read."""
        if not self.reply.done():
            left: asyncio.Future[Any] = asyncio.ensure_future(self._receive())
            try:
                await asyncio.wait([self.reply, left], return_when=asyncio.FIRST_COMPLETED)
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
