"""The requests of one connection, which are answered in the order that they came."""

import asyncio
from collections import deque
from time import perf_counter
from typing import Any, Protocol, cast

import orjson
from uvicorn.server import ServerState

from modelpool.service.dialects.call import JSON_TYPE
from modelpool.service.transports.http.gateway import Gateway
from modelpool.service.transports.http.wire import Wire

_MOST_BUFFERED, _MOST_PIPELINED = 1024 * 1024, 64
_LAST_CALL = 0.25  # seconds for a request that is already on its way


class Request(Protocol):
    """The connection fills in the body as it arrives."""

    chunks: list[bytes]
    complete: bool
    """Whether all of the body has arrived."""
    has_begun_reply: bool

    def advance(self) -> None:
        """Called whenever it is first in line, and there is news: more of its body, or its turn."""

    def await_rest(self) -> None:
        """Called when it is first in line, and the client has paused before the end of its body."""

    def abandon(self) -> None:
        """The client has gone."""


class Link(Wire):
    """`Connection` builds on it. uvicorn calls `retire` and `shutdown`, and each request calls `end_request` once."""

    client: str | None

    def __init__(self, gateway: Gateway, server: ServerState) -> None:
        super().__init__(gateway, server)
        self._incoming: Request | None = None
        """The request whose body is being read."""
        self._line: deque[Request] = deque()
        """The request being answered, and any pipelined behind it."""
        self._refusal: tuple[int, str, str] | None = None
        self._paused = self._half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.peer = (transport.get_extra_info("peername") or (None,))[:2]
        self.client = self.peer[0]
        self.server.connections.add(cast(Any, self))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.server.connections.discard(cast(Any, self))
        if self._line:
            self._line[0].abandon()
        self._line.clear()
        self._incoming = None

    def is_in_use(self) -> bool:
        return bool(self._line)

    def eof_received(self) -> bool:
        """A client may close its side as soon as it has sent its requests. TLS has no such state."""
        if self.hung_up or not (self._line and self._line[0].complete and self.transport.can_write_eof()):
            return False
        self._half_closed = True
        self._drop_incoming()
        self.watch_half_closed(self._line[0].has_begun_reply)
        return True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.loop.call_soon(self._advance)

    def retire(self, within: float) -> None:
        """The server is about to stop: tell the client to close, with the next reply."""
        self.closing = True

    def shutdown(self) -> None:
        self.closing = True
        self.loop.call_later(_LAST_CALL, self._close_if_unused)

    def end_request(self) -> None:
        if self.hung_up:
            return
        request, self.active_at = self._line.popleft(), perf_counter()
        if self.said_last:
            self.hang_up(lingering=not self._half_closed and (bool(self._line) or not request.complete))
            return
        if request is self._incoming:
            self._incoming = None  # the rest of its body is skipped
        if self._line or self._paused or self._half_closed or self._refusal:
            self.loop.call_soon(self._advance)

    def pace_reading(self) -> None:
        """Reading goes on behind a slow request, within bounds, since only that shows a client leaving."""
        buffered = sum(len(chunk) for request in self._line for chunk in request.chunks)
        full = buffered > _MOST_BUFFERED or len(self._line) > _MOST_PIPELINED
        if full != self._paused and not (self.hung_up or self._half_closed):
            self._paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()

    def _close_if_unused(self) -> None:
        if not self._line:
            self.transport.close()

    def _advance(self) -> None:
        if self.hung_up:
            return
        if self._line and not self.held_bytes:
            (first := self._line[0]).advance()
            if not first.complete:
                first.await_rest()
        elif not self._line and self._refusal:
            status, code, message = self._refusal
            body = orjson.dumps({"error": message, "code": code})
            self.write(
                self.head(status, [JSON_TYPE, (b"content-length", b"%d" % len(body))], False) + b"\r\n\r\n", body
            )
            self.hang_up(lingering=not self._half_closed)
        elif not self._line and self._half_closed:
            self.hang_up(lingering=False)
        self.pace_reading()

    def _refuse(self, refusal: tuple[int, str, str]) -> None:
        """Good requests that came first are answered first."""
        self._refusal = refusal
        if self._incoming is not None and self._line[0] is self._incoming:
            request = self._line.pop()
            self._advance()
            request.abandon()
        else:
            self._drop_incoming()
            self._advance()

    def _drop_incoming(self) -> None:
        if self._incoming is not None:
            self._line.pop()
            self._incoming = None
