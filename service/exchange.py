"""One HTTP request and its reply, straight over ASGI."""

import logging
import os
import re
from itertools import count

import orjson
from starlette.types import Message, Receive, Scope, Send

from modelpool.service.codecs.call import JSON_TYPE, Headers
from modelpool.service.errors import MethodNotAllowedError, status_of

logger = logging.getLogger(__name__)

_ID_FORMAT = os.urandom(6).hex().encode() + b"-%x"
_ID_NUMBERS = count(1)
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_ERROR_HEADERS = {401: (b"www-authenticate", b"Bearer"), 408: (b"connection", b"close"), 429: (b"retry-after", b"1")}
CALLER_LEFT = 499
EXCHANGE = "modelpool.exchange"
"""Where FastAPI's routes find the Exchange in their scope."""


class Exchange:
    model = ""
    """The served model that it reached: never the request's own text."""
    status = CALLER_LEFT
    held_bytes = 0
    """Its share of --max-queue-bytes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self._send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id")
        self.id = given if given and _SAFE_ID.fullmatch(given) else _ID_FORMAT % next(_ID_NUMBERS)
        self.reply_headers = [(b"x-request-id", self.id)]

    async def send(self, message: Message) -> None:
        """For routes that write their own replies."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), *self.reply_headers]
        await self._send(message)

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        self.status = status
        headers = [(b"content-length", b"%d" % len(body)), *headers, *self.reply_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def reply_with_error(self, error: Exception) -> None:
        (status, code), message = status_of(error) or (500, "internal"), str(error)
        if status == 500:
            logger.error("a request failed", exc_info=error, extra={"request_id": self.id.decode()})
        if status_of(error) is None:
            message = f"an internal error; the server's log has it under the request id {self.id.decode()}"
        headers = [JSON_TYPE]
        if status in _ERROR_HEADERS:
            headers.append(_ERROR_HEADERS[status])
        elif isinstance(error, MethodNotAllowedError):
            headers.append((b"allow", error.allowed.encode()))
        if self.status == CALLER_LEFT:  # or else a reply has begun
            await self.reply(status, headers, orjson.dumps({"error": message, "code": code}))
