"""A small inference request, which goes straight to the gateway. It makes no coroutine, task, future or ASGI scope."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Self

from modelpool.service.dialects.call import Headers
from modelpool.service.dialects.routes import Match
from modelpool.service.dialects.v2 import JSON_LENGTH
from modelpool.service.errors import CallerLeftError
from modelpool.service.formats.compression import is_worth_compressing
from modelpool.service.inference.infer import Inference
from modelpool.service.observers.record import Head
from modelpool.service.transports.http.base_connection import BaseConnection
from modelpool.service.transports.http.exchange import Exchange

_PER_REQUEST_HEADERS = (b"content-length", b"x-request-id", b"traceparent")


class SmallHead(Head):
    def __init__(self, path: str, query: bytes, headers: dict[bytes, bytes], route: Match, keep_alive: bool) -> None:
        super().__init__("POST", path, query, headers)
        self.route, self.keep_alive, self.length = route, keep_alive, int(headers[b"content-length"])
        # JSON_LENGTH is checked against the body's length, so requests that have it must share that too.
        own = _PER_REQUEST_HEADERS if JSON_LENGTH not in headers else ()
        shared = [pair for pair in headers.items() if pair[0] not in own]
        self.likeness = repr((path, query, shared))
        """Equal for heads that the gateway and the dialect treat alike."""
        self.has_origin = b"origin" in headers
        """A request from a web page needs CORS headers of its own in its reply."""


class Direct(Exchange):
    head: SmallHead
    is_inference = complete = True
    has_begun_reply = False
    chunks: list[bytes] = []  # noqa: RUF012 - one that is arriving gets its own
    _start: Callable[[Self], None] | None = None
    """Set until the request has been started."""
    _inference: Inference | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, head: SmallHead, connection: BaseConnection, body: bytes = b"") -> None:
        Exchange.__init__(self, head, connection.client)
        self.connection, self.body = connection, body

    def arriving(self, start: Callable[[Self], None]) -> Self:
        """For a request whose body is yet to come. It calls `start` once it is whole, and first in the queue."""
        self.complete, self.chunks, self._start = False, [], start
        return self

    def advance(self) -> None:
        if self.complete and (start := self._take_start()):
            self.body, self.chunks = b"".join(self.chunks), []
            start(self)

    def await_rest(self) -> None:
        if self._timer is None:
            uploads = self.connection.gateway.uploads
            self._timer = self.connection.loop.call_later(uploads.seconds, self._end_unstarted, uploads.timeout_error())

    def abandon(self) -> None:
        if self._inference is not None:
            self._inference.end(CallerLeftError())
        self._end_unstarted(CallerLeftError())

    def infer_alone(self) -> None:
        gateway = self.connection.gateway
        try:
            if self.connection.hung_up:
                raise CallerLeftError
            gateway.admit(self)
            inference = gateway.infer(self, self.head.route, self.body)
        except Exception as error:  # noqa: BLE001 - every failure gets the one error shape
            gateway.respond(self, error)
        else:
            if not self.has_begun_reply:
                self._inference = inference

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        self.has_begun_reply, self._inference, connection = True, None, self.connection
        head = connection.head(status, headers, self.head.keep_alive)
        connection.write(b"%b\r\ncontent-length: %d\r\n\r\n" % (head, len(body)), body)
        connection.end_request()

    def _take_start(self) -> Callable[[Self], None] | None:
        start, self._start = self._start, None
        if self._timer is not None:
            self._timer.cancel()
        return start

    def _end_unstarted(self, error: Exception) -> None:
        if self._take_start():
            self.connection.gateway.respond(self, error)


def respond_to_all(requests: Sequence[Direct], headers: Headers, bodies: Sequence[bytes]) -> None:
    """Answers requests that were run as a group. Their replies share all headers but the id and the length."""
    first, plain = requests[0], []
    gateway, compressed = first.connection.gateway, is_worth_compressing(bodies[0], first.head.headers)
    shared = first.connection.plain_head(200, headers).replace(b"%", b"%%")
    template = shared + b"\r\nx-request-id: %b\r\ncontent-length: %d\r\n\r\n%b"
    for request, body in zip(requests, bodies, strict=True):
        connection = request.connection
        is_closing = connection.closing or connection.transport.is_closing() or not request.head.keep_alive
        if compressed or is_closing or connection.sent_early:
            gateway.respond(request, (headers, body))
        else:
            request.status = 200
            plain.append((request, template % (request.id, len(body), body)))
    # Writes come last and together, since each one leaves the processor's caches cold.
    for request, _ in plain:
        request.connection.end_request()
    gateway.observe([request for request, _ in plain])
    for request, reply in plain:
        request.connection.transport.write(reply)
