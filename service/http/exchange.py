"""One HTTP request and its reply, whichever way it came."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import count
from time import perf_counter

import orjson
from starlette.middleware.cors import CORSMiddleware

from modelpool.service.codecs.call import JSON_TYPE, Call, Headers, Reply
from modelpool.service.codecs.routes import match_route
from modelpool.service.errors import MethodNotAllowedError, status_of
from modelpool.service.record import Record
from modelpool.service.settings import worded

logger = logging.getLogger(__name__)

_IDS = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 408: (b"connection", b"close"), 429: (b"retry-after", b"1")}


class Head:
    """A request's line and headers. Requests that repeat them may share one, so it never changes."""

    def __init__(self, verb: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> None:
        self.verb, self.path, self.query, self.headers = verb, path, query, headers
        given = headers.get(b"x-request-id")
        self.given_id = given if given and _SAFE_ID.fullmatch(given) else None


class Exchange(Record, ABC):
    head: Head
    cors: Sequence[CORSMiddleware] = ()
    """What a user has put around our app."""
    origin_headers: Sequence[tuple[bytes, bytes]] = ()

    def __init__(self, head: Head, client: str | None) -> None:
        self.started, self.head, self.client = perf_counter(), head, client
        self.id = head.given_id or next(_IDS)

    def with_own_headers(self, headers: Iterable[tuple[bytes, bytes]]) -> Headers:
        return [*headers, *self.origin_headers, (b"x-request-id", self.id)]

    @abstractmethod
    def send(self, status: int, headers: Headers, body: bytes) -> None:
        """The whole reply. `headers` lack only its length."""

    def describe_error(self, error: Exception) -> tuple[int, Reply]:
        (status, code), message = status_of(error) or (500, "internal"), worded(str(error))
        if status == 500:
            logger.error("a request failed", exc_info=error, extra={"request_id": self.id.decode()})
        if status_of(error) is None:
            message = f"an internal error; the server's log has it under the request id {self.id.decode()}"
        headers = [JSON_TYPE]
        if status in _ERROR_HEADERS:
            headers.append(_ERROR_HEADERS[status])
        elif isinstance(error, MethodNotAllowedError):
            headers.append((b"allow", error.allowed.encode()))
        route = match_route(self.head.path) if self.head.verb == "POST" else None
        status, body = (route[0] if route else Call).word_error(status, code, message)
        return status, (headers, orjson.dumps(body))
