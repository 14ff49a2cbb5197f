"""One HTTP request and its reply, whichever way it came."""

import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count
from time import perf_counter

import orjson
from starlette.middleware.cors import CORSMiddleware

from modelpool.service.codecs.call import JSON_TYPE, Headers, Reply
from modelpool.service.errors import MethodNotAllowedError, status_of
from modelpool.service.record import Record
from modelpool.service.settings import worded

logger = logging.getLogger(__name__)

_ID_FORMAT = os.urandom(6).hex().encode() + b"-%x"
_ID_NUMBERS = count(1)
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 408: (b"connection", b"close"), 429: (b"retry-after", b"1")}


class Exchange(Record, ABC):
    cors: Sequence[CORSMiddleware] = ()
    """What a user has put around our app."""

    def __init__(self, verb: str, path: str, query: bytes, headers: dict[bytes, bytes], client: str | None) -> None:
        self.started = perf_counter()
        self.verb, self.path, self.client = verb, path, client
        self.query, self.headers = query, headers
        given = headers.get(b"x-request-id")
        self.id = given if given and _SAFE_ID.fullmatch(given) else _ID_FORMAT % next(_ID_NUMBERS)
        self.reply_headers = [(b"x-request-id", self.id)]
        """For any reply to it."""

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
        return status, (headers, orjson.dumps({"error": message, "code": code}))
