"""One socket, below HTTP's parsing: writes replies, bounds the time and memory that a client can hold, and closes."""

import asyncio
import socket
from abc import ABC, abstractmethod
from http import HTTPStatus
from time import perf_counter
from typing import cast

from uvicorn.server import ServerState

from modelpool.service.dialects.call import Headers
from modelpool.service.transports.http.gateway import Gateway

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_CLOSE = (b"connection", b"close")
_LARGEST_JOINED = 64 * 1024
_LINGER = 2  # seconds without a byte from a client whose request we have stopped reading
_FIRST_LOOK, _LONGEST_BETWEEN_LOOKS = 0.002, 0.25


class Wire(asyncio.Protocol, ABC):
    """`Link` builds on it, and calls `hang_up` once it has no more to say."""

    transport: asyncio.Transport

    def __init__(self, gateway: Gateway, server: ServerState) -> None:
        self.gateway = gateway
        self.server = server
        self.loop = asyncio.get_running_loop()
        self.closing = server.lame_duck
        """Whether the next reply is to be the last."""
        self.said_last = self.hung_up = False
        self.held_bytes = 0
        """What the client has yet to read, as a share of the ByteBudget."""
        self.writable = asyncio.Event()
        self.writable.set()
        self.active_at = perf_counter()
        self.sent_early = 0
        self._timers: dict[str, asyncio.TimerHandle] = {}

    @abstractmethod
    def is_in_use(self) -> bool: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self.hung_up = True
        self.resume_writing()
        for timer in self._timers.values():
            timer.cancel()

    def head(self, status: int, headers: Headers, keep_alive: bool) -> bytes:
        """Sets `said_last` if the connection ends with this reply."""
        if status != 200 and _CLOSE in headers:
            self.said_last = True
        elif self.closing or not keep_alive:
            self.said_last, headers = True, [*headers, _CLOSE]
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

    def pause_writing(self) -> None:
        self.writable.clear()
        self.gateway.service.byte_budget.set_share(self, unsent := self.transport.get_write_buffer_size())
        self._abort_if_stalled(unsent + 1)

    def resume_writing(self) -> None:
        self.writable.set()
        self.gateway.service.byte_budget.set_share(self, 0)
        if timer := self._timers.pop("unsent", None):
            timer.cancel()

    def hang_up(self, lingering: bool) -> None:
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

    def watch_half_closed(self, reply_has_begun: bool) -> None:
        """A client that has only finished sending looks like one that has gone, until we write to it.

        Every reply begins with the same letter, so that is sent now. A client that has gone answers with a reset.
        """
        if not reply_has_begun and not self.sent_early:
            self.write(b"H", b"")
            self.sent_early = 1
        self._abort_if_reset(_FIRST_LOOK)

    def _abort_if_reset(self, seconds: float) -> None:
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            longer = min(2 * seconds, _LONGEST_BETWEEN_LOOKS)
            self._timers["reset"] = self.loop.call_later(seconds, self._abort_if_reset, longer)

    def _abort_if_stalled(self, unsent_before: int) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._timers["unsent"] = self.loop.call_later(self.gateway.uploads.seconds, self._abort_if_stalled, unsent)

    def _close_if_quiet(self, latest: float) -> None:
        if (left := min(self.active_at + _LINGER, latest) - perf_counter()) > 0:
            self._timers["linger"] = self.loop.call_later(left + _FIRST_LOOK, self._close_if_quiet, latest)
        else:
            self.transport.close()

    def _close_if_idle(self) -> None:
        """Also ends a client that never finishes its headers."""
        if self.is_in_use() or self.held_bytes:
            self.active_at = perf_counter()
        if (left := self.active_at + self.gateway.service.settings.keep_alive - perf_counter()) > 0:
            self._timers["idle"] = self.loop.call_later(left + _FIRST_LOOK, self._close_if_idle)
        else:
            self.transport.abort()
