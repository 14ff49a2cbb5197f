"""An HTTP connection, apart from its parser.

It answers requests in the order that they came, and bounds the time and the memory that a client can hold.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from http import HTTPStatus
from time import perf_counter
from typing import Any, Protocol, cast

import orjson
from uvicorn.server import ServerState

from modelpool.service.dialects.call import JSON_TYPE, Headers
from modelpool.service.transports.http.gateway import Gateway

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_CLOSE = (b"connection", b"close")
_LARGEST_JOINED = 64 * 1024
_LINGER = 2  # seconds without a byte from a client whose request we have stopped reading
_FIRST_POLL, _LONGEST_POLL = 0.002, 0.25
_MOST_BUFFERED, _MOST_PIPELINED = 1024 * 1024, 64
_SHUTDOWN_WAIT = 0.25  # seconds for a request that is already on its way


class Request(Protocol):
    """The connection fills in the body as it arrives."""

    chunks: list[bytes]
    complete: bool
    """Whether all of the body has arrived."""
    has_begun_reply: bool
    is_streaming: bool

    def advance(self) -> None:
        """Called when the request reaches the front of the queue, and then whenever more of its body arrives."""

    def await_rest(self) -> None:
        """Called when the request is at the front of the queue, and its body is still incomplete."""

    def abandon(self) -> None:
        """The client has gone."""


def as_chunk(body: bytes, is_last: bool) -> bytes:
    return (body and b"%x\r\n%b\r\n" % (len(body), body)) + b"0\r\n\r\n" * is_last


class BaseConnection(asyncio.Protocol):
    """uvicorn calls `retire` and `shutdown`, and each request calls `end_request` once."""

    transport: asyncio.Transport

    def __init__(self, gateway: Gateway, server: ServerState) -> None:
        self.gateway = gateway
        self.server = server
        self.loop = asyncio.get_running_loop()
        self.closing = server.lame_duck
        """Whether the next reply is to be the last."""
        self.sent_last_reply = self.hung_up = False
        self.held_bytes = 0
        """What the client has yet to read, as a share of the ByteBudget."""
        self.writable = asyncio.Event()
        self.writable.set()
        self._resume: Callable[[], None] | None = None
        self.active_at = perf_counter()
        self.sent_early = 0
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._incoming: Request | None = None
        """The request whose body is being read."""
        self._requests: deque[Request] = deque()
        """The request being answered, and any pipelined behind it."""
        self._refusal: tuple[int, str, str] | None = None
        self._paused = self._half_closed = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or (None,))[:2]
        self.client: str | None = self.peer[0]
        self.server.connections.add(cast(Any, self))
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.hung_up = True
        self.resume_writing()
        for timer in self._timers.values():
            timer.cancel()
        self.server.connections.discard(cast(Any, self))
        if self._requests:
            self._requests[0].abandon()
        self._requests.clear()
        self._incoming = None

    def eof_received(self) -> bool:
        """A client may close its side as soon as it has sent its requests. TLS has no such state."""
        if self.hung_up or not (self._requests and self._requests[0].complete and self.transport.can_write_eof()):
            return False
        if self._requests[0].is_streaming:  # by now it can only mean that the client has gone
            return False
        self._half_closed = True
        self._drop_incoming()
        # A client that has only finished sending looks like one that has gone, until we write to it. So send the
        # letter that every reply begins with. A client that has gone answers with a reset.
        if not self._requests[0].has_begun_reply and not self.sent_early:
            self.write(b"H", b"")
            self.sent_early = 1
        self._abort_if_reset(_FIRST_POLL)
        return True

    def retire(self, within: float) -> None:
        """The server is about to stop: tell the client to close, with the next reply."""
        self.closing = True

    def shutdown(self) -> None:
        self.closing = True
        self.loop.call_later(_SHUTDOWN_WAIT, self._close_if_unused)

    def end_request(self) -> None:
        if self.hung_up:
            return
        request, self.active_at = self._requests.popleft(), perf_counter()
        if self.sent_last_reply:
            self._hang_up(lingering=not self._half_closed and (bool(self._requests) or not request.complete))
            return
        if request is self._incoming:
            self._incoming = None  # the rest of its body is skipped
        if self._requests or self._paused or self._half_closed or self._refusal:
            self.loop.call_soon(self._advance)

    def apply_backpressure(self) -> None:
        """Pauses reading only when too much is buffered, since a disconnect is noticed only while reading."""
        buffered = sum(len(chunk) for request in self._requests for chunk in request.chunks)
        full = buffered > _MOST_BUFFERED or len(self._requests) > _MOST_PIPELINED
        if full != self._paused and not (self.hung_up or self._half_closed):
            self._paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()

    def head(self, status: int, headers: Headers, keep_alive: bool) -> bytes:
        """The status line and the headers. Sets `sent_last_reply` if the connection ends with this reply."""
        if status != 200 and _CLOSE in headers:
            self.sent_last_reply = True
        elif self.closing or not keep_alive:
            self.sent_last_reply, headers = True, [*headers, _CLOSE]
        return self.plain_head(status, headers)

    def plain_head(self, status: int, headers: Headers) -> bytes:
        return _STATUS_LINES[status] + b"\r\n".join(map(b": ".join, self.server.default_headers + headers))

    def write(self, head: bytes, body: bytes) -> None:
        if self.hung_up or self.transport.is_closing():
            return
        if self.sent_early:
            head, self.sent_early = head[self.sent_early :], 0
        if len(body) > _LARGEST_JOINED:
            self.transport.writelines((head, body))
        else:
            self.transport.write(head + body)

    def when_writable(self, resume: Callable[[], None]) -> None:
        if self.writable.is_set():
            resume()
        else:
            self._resume = resume

    def pause_writing(self) -> None:
        self.writable.clear()
        self.gateway.service.byte_budget.set_share(self, unsent := self.transport.get_write_buffer_size())
        self._abort_if_stalled(unsent + 1)

    def resume_writing(self) -> None:
        self.writable.set()
        self.gateway.service.byte_budget.set_share(self, 0)
        if timer := self._timers.pop("unsent", None):
            timer.cancel()
        if resume := self._resume:
            self._resume = None
            self.loop.call_soon(resume)
        self.loop.call_soon(self._advance)

    def _hang_up(self, lingering: bool) -> None:
        """Closing with bytes unread would reset the connection, and the client could lose its reply. So linger."""
        self.hung_up = True
        if not lingering or self.transport.is_closing():
            self.transport.close()
            return
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.transport.resume_reading()
        self.active_at = perf_counter()
        self._close_if_quiet(self.active_at + self.gateway.uploads.seconds)

    def _close_if_unused(self) -> None:
        if not self._requests:
            self.transport.close()

    def _advance(self) -> None:
        if self.hung_up:
            return
        if self._requests and not self.held_bytes:
            (first := self._requests[0]).advance()
            if not first.complete:
                first.await_rest()
        elif not self._requests and self._refusal:
            status, code, message = self._refusal
            body = orjson.dumps({"error": message, "code": code})
            head = self.head(status, [JSON_TYPE, (b"content-length", b"%d" % len(body))], False)
            self.write(head + b"\r\n\r\n", body)
            self._hang_up(lingering=not self._half_closed)
        elif not self._requests and self._half_closed:
            self._hang_up(lingering=False)
        self.apply_backpressure()

    def _refuse(self, refusal: tuple[int, str, str]) -> None:
        """Answers malformed HTTP with an error and closes, once the valid requests before it are answered."""
        self._refusal = refusal
        if self._incoming is not None and self._requests[0] is self._incoming:
            request = self._requests.pop()
            self._advance()
            request.abandon()
        else:
            self._drop_incoming()
            self._advance()

    def _drop_incoming(self) -> None:
        if self._incoming is not None:
            self._requests.pop()
            self._incoming = None

    def _abort_if_reset(self, seconds: float) -> None:
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            longer = min(2 * seconds, _LONGEST_POLL)
            self._timers["reset"] = self.loop.call_later(seconds, self._abort_if_reset, longer)

    def _abort_if_stalled(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._timers["unsent"] = self.loop.call_later(self.gateway.uploads.seconds, self._abort_if_stalled, unsent)

    def _close_if_quiet(self, latest: float) -> None:
        if (left := min(self.active_at + _LINGER, latest) - perf_counter()) > 0:
            self._timers["linger"] = self.loop.call_later(left + _FIRST_POLL, self._close_if_quiet, latest)
        else:
            self.transport.close()

    def _close_if_idle(self) -> None:
        """Also ends a client that never finishes its headers."""
        if self._requests or self.held_bytes:
            self.active_at = perf_counter()
        if (left := self.active_at + self.gateway.service.settings.keep_alive - perf_counter()) > 0:
            self._timers["idle"] = self.loop.call_later(left + _FIRST_POLL, self._close_if_idle)
        else:
            self.transport.abort()
