"""One HTTP request and its reply, with or without ASGI."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import orjson
from starlette.middleware.cors import CORSMiddleware

from modelpool.service.dialects.call import EVENTS_TYPE, JSON_TYPE, Call, Headers, Reply
from modelpool.service.dialects.routes import match_route
from modelpool.service.errors import MethodNotAllowedError
from modelpool.service.observers.record import Record

_STREAM_HEADERS = (
    EVENTS_TYPE,
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)  # or nginx holds it back
_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 408: (b"connection", b"close"), 429: (b"retry-after", b"1")}


class Exchange(Record, ABC):
    cors: Sequence[CORSMiddleware] = ()
    """The CORS middleware that a user has put around our app."""
    origin_headers: Sequence[tuple[bytes, bytes]] = ()
    is_streaming = False

    def with_own_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        return [*headers, *self.origin_headers, (b"x-request-id", self.id)]

    @abstractmethod
    def send(self, status: int, headers: Headers, body: bytes) -> None:
        """Sends the whole reply, and adds Content-Length to `headers`."""

    def write_event(self, event: bytes) -> None:
        headers = None
        if not self.is_streaming:
            traced = [(b"x-trace-id", self.trace_id.encode())] if self.trace_id else []
            self.is_streaming, headers = True, self.with_own_headers([*_STREAM_HEADERS, *traced])
        self.send_part(headers, event, False)

    @abstractmethod
    def send_part(self, headers: Headers | None, body: bytes, is_last: bool) -> None:
        """Sends a part of a stream. The first has the headers."""

    @abstractmethod
    def when_ready(self, resume: Callable[[], None]) -> None: ...

    def describe_error(self, error: Exception, status: int, code: str, message: str) -> tuple[int, Reply]:
        headers = [JSON_TYPE]
        if status in _ERROR_HEADERS:
            headers.append(_ERROR_HEADERS[status])
        elif isinstance(error, MethodNotAllowedError):
            headers.append((b"allow", error.allowed.encode()))
        route = match_route(self.path) if self.verb == "POST" else None
        status, body = (route[0] if route else Call).word_error(status, code, message)
        return status, (headers, orjson.dumps(body))
