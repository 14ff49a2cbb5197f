"""A small inference request, which goes straight to the gateway. It makes no coroutine, task, future or ASGI scope."""

import asyncio
from collections.abc import Callable

from modelpool.service.dialects.call import Headers
from modelpool.service.errors import CallerLeftError
from modelpool.service.inference.infer import Inference
from modelpool.service.inference.merged import Request
from modelpool.service.transports.http.base_connection import BaseConnection, as_chunk
from modelpool.service.transports.http.exchange import Exchange


class Direct(Exchange, Request):
    """Its connection fills in the first four."""

    connection: BaseConnection
    keep_alive: bool
    chunks: list[bytes]
    start: "Callable[[Direct], None] | None"
    """Called once its body is whole, and it is first in its connection's queue."""
    is_inference = True
    complete = has_begun_reply = False
    inference: Inference | None = None
    _timer: asyncio.TimerHandle | None = None

    def advance(self) -> None:
        if self.complete and (start := self.start):
            self.start, self.body = None, b"".join(self.chunks)
            self.chunks.clear()
            if self._timer is not None:
                self._timer.cancel()
            start(self)

    def await_rest(self) -> None:
        if self._timer is None:
            uploads = self.connection.gateway.uploads
            self._timer = self.connection.loop.call_later(uploads.seconds, self._end_unstarted, uploads.timeout_error())

    def abandon(self) -> None:
        if self.inference is not None:
            self.inference.end(CallerLeftError())
        self._end_unstarted(CallerLeftError())

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        self.has_begun_reply, self.inference, connection = True, None, self.connection
        head = connection.head(status, headers, self.keep_alive)
        connection.write(b"%b\r\ncontent-length: %d\r\n\r\n" % (head, len(body)), body)
        connection.end_request()

    def send_part(self, headers: Headers | None, body: bytes, is_last: bool) -> None:
        """A client that won't keep the connection may know no chunks, so its stream ends by closing."""
        connection, head = self.connection, b""
        if headers is not None:
            chunked = [(b"transfer-encoding", b"chunked")] * self.keep_alive
            self.has_begun_reply, head = True, connection.head(200, headers + chunked, self.keep_alive) + b"\r\n\r\n"
        connection.write(head, as_chunk(body, is_last) if self.keep_alive else body)
        if is_last:
            self.inference = None
            connection.end_request()

    def when_ready(self, resume: Callable[[], None]) -> None:
        self.connection.when_writable(resume)

    def _end_unstarted(self, error: Exception) -> None:
        if self.start:
            self.start = None
            if self._timer is not None:
                self._timer.cancel()
            self.connection.gateway.respond(self, error)
