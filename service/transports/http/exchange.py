"""One HTTP request and its reply, with or without ASGI."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import orjson
from starlette.middleware.cors import CORSMiddleware

from modelpool.service.dialects.call import JSON_TYPE, Call, Headers, Reply
from modelpool.service.dialects.routes import match_route
from modelpool.service.errors import MethodNotAllowedError
from modelpool.service.observers.record import Record

_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 408: (b"connection", b"close"), 429: (b"retry-after", b"1")}


class Exchange(Record, ABC):
    cors: Sequence[CORSMiddleware] = ()
    """The CORS middleware that a user has put around our app."""
    origin_headers: Sequence[tuple[bytes, bytes]] = ()

    def with_own_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        return [*headers, *self.origin_headers, (b"x-request-id", self.id)]

    @abstractmethod
    def send(self, status: int, headers: Headers, body: bytes) -> None:
        """Sends the whole reply, and adds Content-Length to `headers`."""

    def describe_error(self, error: Exception, status: int, code: str, message: str) -> tuple[int, Reply]:
        headers = [JSON_TYPE]
        if status in _ERROR_HEADERS:
            headers.append(_ERROR_HEADERS[status])
        elif isinstance(error, MethodNotAllowedError):
            headers.append((b"allow", error.allowed.encode()))
        route = match_route(self.path) if self.verb == "POST" else None
        status, body = (route[0] if route else Call).word_error(status, code, message)
        return status, (headers, orjson.dumps(body))
