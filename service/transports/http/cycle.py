"""Runs the ASGI app for one request of a connection."""

import asyncio
import logging

from starlette.types import ASGIApp, Message, Scope

from modelpool.service.dialects.call import Headers
from modelpool.service.transports.http.base_connection import BaseConnection, as_chunk

logger = logging.getLogger(__name__)


class Cycle:
    """ASGI's `receive` and `send` for one request."""

    complete = has_begun_reply = is_streaming = False
    _replied = _delivered = _chunked = False
    _head = b""
    _task: asyncio.Task[None] | None = None

    def __init__(self, connection: BaseConnection, app: ASGIApp, scope: Scope, keep_alive: bool) -> None:
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []
        self._connection, self._app, self._scope = connection, app, scope
        self._expects_continue = dict(scope["headers"]).get(b"expect", b"").lower() == b"100-continue"
        self._changed = asyncio.Event()

    def advance(self) -> None:
        self._changed.set()
        if self._task is None:
            self._task, tasks = self._connection.loop.create_task(self._run()), self._connection.server.tasks
            tasks.add(self._task)
            self._task.add_done_callback(tasks.discard)

    def await_rest(self) -> None:
        """The app times the upload."""

    def abandon(self) -> None:
        self._changed.set()

    async def _run(self) -> None:
        try:
            await self._app(self._scope, self._receive, self._send)
        except Exception:
            logger.exception("a reply could not be sent")
        self._connection.sent_last_reply |= not self._replied
        self._connection.end_request()

    async def _receive(self) -> Message:
        while not (self._replied or self._connection.hung_up):
            if self.chunks or (self.complete and not self._delivered):
                body, self.chunks, self._delivered = b"".join(self.chunks), [], self.complete
                self._connection.apply_backpressure()
                return {"type": "http.request", "body": body, "more_body": not self.complete}
            if self._expects_continue and not self.complete:
                self._expects_continue = False
                self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n", b"")
            self._changed.clear()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = self._make_head(message["status"], list(message.get("headers", ())))
            return
        await self._connection.writable.wait()
        body, more = message.get("body", b""), message.get("more_body")
        if self._scope["method"] == "HEAD":
            body = b""
        elif self._chunked:
            body = as_chunk(body, not more)
        self._connection.write(self._head, body)
        self._head, self.has_begun_reply, self._replied = b"", True, not more
        self.is_streaming = self._chunked and not self._replied
        self._changed.set()

    def _make_head(self, status: int, headers: Headers) -> bytes:
        if any(b"\n" in name + value for name, value in headers):
            raise ValueError("a reply's header holds a line break")
        if b"content-length" not in dict(headers) and status not in (204, 304):
            self._chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        # A client that is still waiting to be asked for its body may or may not send it.
        in_step = self.complete or not self._expects_continue
        return self._connection.head(status, headers, self.keep_alive and in_step) + b"\r\n\r\n"
