"""One HTTP request and its reply, straight over ASGI."""

import logging

import orjson
from starlette.types import Receive, Scope, Send

from modelpool.runtime.errors import TooLargeError
from modelpool.service.codecs.call import JSON_TYPE, Headers
from modelpool.service.errors import CallerLeftError, MethodNotAllowedError, status_of

logger = logging.getLogger(__name__)


class Exchange:
    __slots__ = ("headers", "receive", "scope", "send")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])

    async def read_body(self, limit: int) -> bytes:
        size = int(self.headers.get(b"content-length", 0))
        chunks, received = [], 0
        while max(size, received) <= limit:
            message = await self.receive()
            if message["type"] != "http.request":
                raise CallerLeftError
            chunks.append(message.get("body", b""))
            received += len(chunks[-1])
            if not message.get("more_body") and received <= limit:
                return b"".join(chunks)
        raise TooLargeError(f"the body is over the limit of {limit} bytes (--max-body)")

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        headers.append((b"content-length", b"%d" % len(body)))
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        await self.send({"type": "http.response.body", "body": body})

    async def reply_with_error(self, error: Exception) -> None:
        (status, code), message = status_of(error) or (500, "internal"), str(error)
        if status_of(error) is None:
            logger.error("unexpected error", exc_info=error)
            message = "an internal error; see the server's log"
        headers = [JSON_TYPE]
        if status == 429:
            headers.append((b"retry-after", b"1"))
        elif isinstance(error, MethodNotAllowedError):
            headers.append((b"allow", error.allowed.encode()))
        await self.reply(status, headers, orjson.dumps({"error": message, "code": code}))
