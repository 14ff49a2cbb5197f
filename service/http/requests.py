"""The two ways in which a connection hands a request on: straight to the gateway, or through ASGI."""

import asyncio
import logging
from collections.abc import Callable
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope

from modelpool.service.codecs.call import Call, Headers, Target
from modelpool.service.errors import CallerLeftError
from modelpool.service.http.exchange import Exchange
from modelpool.service.http.wire import Wire
from modelpool.service.infer import Inference

logger = logging.getLogger(__name__)


class Request(Protocol):
    """The connection fills in the body as it arrives. Each request calls its `on_end` once it has been started."""

    chunks: list[bytes]
    complete: bool
    """Whether all of the body has arrived."""
    keep_alive: bool
    has_begun_reply: bool

    def advance(self) -> None:
        """Called whenever it is first in line, and there is news: more of its body, or its turn."""

    def await_rest(self) -> None:
        """Called when it is first in line, and the client has paused before the end of its body."""

    def abandon(self) -> None:
        """The client has gone."""


class Direct(Exchange):
    """A small inference request. It makes no coroutine, task, future or ASGI scope."""

    is_inference = True
    complete = has_begun_reply = False
    route: tuple[type[Call], Target]
    wire: Wire
    on_end: Callable[[], None]
    keep_alive: bool
    chunks: list[bytes]
    _started = False
    _inference: Inference | None = None
    _timer: asyncio.TimerHandle | None = None

    def advance(self) -> None:
        if self.complete and not self._started:
            self._started, gateway = True, self.wire.gateway
            if self._timer is not None:
                self._timer.cancel()
            try:
                gateway.admit(self)
                inference = gateway.infer(self, self.route, b"".join(self.chunks))
            except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
                gateway.respond(self, error)
            else:
                if not self.has_begun_reply:
                    self._inference = inference

    def await_rest(self) -> None:
        if self._timer is None:
            uploads = self.wire.gateway.uploads
            self._timer = self.wire.loop.call_later(uploads.seconds, self._end_unstarted, uploads.lateness())

    def abandon(self) -> None:
        if self._inference is not None:
            self._inference.end(CallerLeftError())
        self._end_unstarted(CallerLeftError())

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        self.has_begun_reply, self._inference, wire = True, None, self.wire
        wire.write(b"%b\r\ncontent-length: %d\r\n\r\n" % (wire.head(status, headers, self.keep_alive), len(body)), body)
        self.on_end()

    def _end_unstarted(self, error: Exception) -> None:
        if not self._started:
            self._started = True
            if self._timer is not None:
                self._timer.cancel()
            self.wire.gateway.respond(self, error)


class Cycle:
    """Any other request, as ASGI's `receive` and `send`."""

    complete = has_begun_reply = False
    _replied = _delivered = _chunked = False
    _head = b""
    _task: asyncio.Task[None] | None = None

    def __init__(
        self,
        wire: Wire,
        app: ASGIApp,
        scope: Scope,
        keep_alive: bool,
        on_read: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self.keep_alive = keep_alive
        self.chunks: list[bytes] = []
        self._wire, self._app, self._scope = wire, app, scope
        self._on_read, self._on_end = on_read, on_end
        self._expects_continue = dict(scope["headers"]).get(b"expect", b"").lower() == b"100-continue"
        self._news = asyncio.Event()

    def advance(self) -> None:
        self._news.set()
        if self._task is None:
            self._task, tasks = self._wire.loop.create_task(self._run()), self._wire.server.tasks
            tasks.add(self._task)
            self._task.add_done_callback(tasks.discard)

    def await_rest(self) -> None:
        """The app times the upload."""

    def abandon(self) -> None:
        self._news.set()

    async def _run(self) -> None:
        try:
            await self._app(self._scope, self._receive, self._send)
        except Exception:
            logger.exception("a reply could not be sent")
        self._wire.said_last |= not self._replied
        self._on_end()

    async def _receive(self) -> Message:
        while not (self._replied or self._wire.hung_up):
            if self.chunks or (self.complete and not self._delivered):
                body, self.chunks, self._delivered = b"".join(self.chunks), [], self.complete
                self._on_read()
                return {"type": "http.request", "body": body, "more_body": not self.complete}
            if self._expects_continue and not self.complete:
                self._expects_continue = False
                self._wire.write(b"HTTP/1.1 100 Continue\r\n\r\n", b"")
            self._news.clear()
            await self._news.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._head = self._make_head(message["status"], list(message.get("headers", ())))
            return
        await self._wire.writable.wait()
        body, more = message.get("body", b""), message.get("more_body")
        if self._scope["method"] == "HEAD":
            body = b""
        elif self._chunked:
            body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + (b"" if more else b"0\r\n\r\n")
        self._wire.write(self._head, body)
        self._head, self.has_begun_reply, self._replied = b"", True, not more
        self._news.set()

    def _make_head(self, status: int, headers: Headers) -> bytes:
        if any(b"\n" in name + value for name, value in headers):
            raise ValueError("a reply's header holds a line break")
        if b"content-length" not in dict(headers) and status not in (204, 304):
            self._chunked = True
            headers.append((b"transfer-encoding", b"chunked"))
        # A client that is still waiting to be asked for its body may or may not send it.
        in_step = self.complete or not self._expects_continue
        return self._wire.head(status, headers, self.keep_alive and in_step) + b"\r\n\r\n"
