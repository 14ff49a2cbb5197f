"""ASGI's `receive` and `send` for one request."""

import asyncio
from http import HTTPStatus
from typing import Protocol

from starlette.types import Message, Scope

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
_CLOSE = (b"connection", b"close")
_LARGEST_JOINED = 64 * 1024


class Link(Protocol):
    transport: asyncio.Transport
    writable: asyncio.Event
    closing: bool

    def default_headers(self) -> list[tuple[bytes, bytes]]: ...
    def resume_reading(self) -> None: ...


class Cycle:
    """The connection fills in the body as it arrives, and calls `wake`."""

    buffered = 0
    complete = False
    """Whether all of the body has arrived."""
    expects_continue = False
    replied = False
    _delivered = False
    _head = b""
    _chunked = False
    _waiter: asyncio.Future[None] | None = None

    def __init__(self, link: Link, scope: Scope, keep_alive: bool) -> None:
        self._link = link
        self.scope = scope
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def take_body(self) -> bytes:
        body, self.chunks, self.buffered, self._delivered = b"".join(self.chunks), [], 0, self.complete
        return body

    def reply_at_once(self, headers: list[tuple[bytes, bytes]], body: bytes) -> bool:
        """The usual reply: a short 200, on a connection that stays open. False if it must go through `send`."""
        link = self._link
        if len(body) > _LARGEST_JOINED or link.closing or not self.keep_alive or not link.writable.is_set():
            return False
        fields = b"\r\n".join(map(b": ".join, link.default_headers() + headers))
        if not link.transport.is_closing():
            link.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n%b\r\n\r\n%b" % (len(body), fields, body))
        self.replied = True
        return True

    async def receive(self) -> Message:
        transport = self._link.transport
        while not (self.replied or transport.is_closing()):
            if self.chunks or (self.complete and not self._delivered):
                return {"type": "http.request", "body": self.take_body(), "more_body": not self.complete}
            if self.expects_continue:
                self.expects_continue = False
                transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._link.resume_reading()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        link = self._link
        if message["type"] == "http.response.start":
            self._head = self._make_head(message["status"], [*link.default_headers(), *message.get("headers", ())])
            return
        if not link.writable.is_set():
            await link.writable.wait()
        body, more = message.get("body", b""), message.get("more_body")
        if self.scope["method"] == "HEAD":
            body = b""
        elif self._chunked:
            body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + (b"" if more else b"0\r\n\r\n")
        if link.transport.is_closing():
            pass
        elif len(body) <= _LARGEST_JOINED:
            link.transport.write(self._head + body)
        else:
            link.transport.writelines((self._head, body))
        self._head = b""
        if not more:
            self.replied = True
            self.wake()

    def _make_head(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        lines = [_STATUS_LINES[status], *map(b": ".join, headers)]
        # A client that is still waiting to be asked for its body may or may not send it.
        if _CLOSE in headers:
            self.keep_alive = False
        elif self._link.closing or not self.keep_alive or (self.expects_continue and not self.complete):
            self.keep_alive = False
            lines.append(b"connection: close")
        head = b"\r\n".join(lines)
        if head.count(b"\n") >= len(lines):
            raise ValueError("a reply's header holds a line break")
        if b"\ncontent-length:" not in head and status not in (204, 304):
            self._chunked = True
            head += b"\r\ntransfer-encoding: chunked"
        return head + b"\r\n\r\n"
