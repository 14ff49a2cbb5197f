"""One client's connection: parses its requests, and hands them to the app in order."""

import asyncio
import logging
from collections import deque
from typing import Any, cast
from urllib.parse import unquote

import httptools
import orjson
from uvicorn import Config
from uvicorn.server import ServerState

from modelpool.service.http import WHOLE_REQUEST
from modelpool.service.http.cycle import Cycle

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 1024
_MOST_BUFFERED = 1024 * 1024
_LAST_CALL = 0.25  # seconds for a request that is already on its way
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Connection(asyncio.Protocol):
    """uvicorn makes one for each socket, and calls `retire` and `shutdown`. httptools calls the `on_` methods."""

    transport: asyncio.Transport

    def __init__(self, config: Config, server_state: ServerState, app_state: dict[str, Any], _loop: Any = None) -> None:
        self._config = config
        self._server = server_state
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0
        self._incoming: Cycle | None = None
        """The request whose body is being read."""
        self._cycles: deque[Cycle] = deque()
        """The request being answered, and any pipelined behind it."""
        self._arrival: asyncio.Future[None] = self._loop.create_future()
        self._idle_since = self._loop.time()
        self._unsent = 0
        self._paused = False
        self.closing = server_state.lame_duck
        self.writable = asyncio.Event()
        self.writable.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": (transport.get_extra_info("sockname") or ())[:2] or None,
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
            "root_path": "",
        }
        task = self._loop.create_task(self._answer_requests())
        task.add_done_callback(self._server.tasks.discard)
        self._server.tasks.add(task)
        self._server.connections.add(cast(Any, self))
        self._timer = self._loop.call_later(self._config.timeout_keep_alive, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(cast(Any, self))
        self._timer.cancel()
        self.writable.set()
        for cycle in self._cycles:
            cycle.wake()
        if not self._arrival.done():
            self._arrival.set_result(None)
        del self._parser  # which refers back to us

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(b"400 Bad Request", "invalid_input", "the request is not valid HTTP/1.1")
        if self._incoming is None and self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(b"413 Content Too Large", "too_large", f"the headers are over {MAX_HEAD_BYTES} bytes")

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        url, version = httptools.parse_url(self._url), parser.get_http_version()
        path = (url.path or b"/").decode()
        scope = self._scope.copy()
        scope["http_version"] = version
        scope["method"] = parser.get_method().decode()
        scope["path"] = unquote(path) if "%" in path else path
        scope["query_string"] = url.query or b""
        scope["headers"] = self._headers
        cycle = self._incoming = Cycle(self, scope, version == "1.1" and parser.should_keep_alive())
        for name, value in self._headers:
            if name == b"expect":
                cycle.expects_continue = value.lower() == b"100-continue"
        self._headers = []  # so that trailers don't join them
        self._cycles.append(cycle)
        if not self._arrival.done():
            self._arrival.set_result(None)
        elif len(self._cycles) > 1:
            self._pause_reading()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if (cycle := self._incoming) and not cycle.replied:
            cycle.chunks.append(body)
            cycle.buffered += len(body)
            if cycle.buffered > _MOST_BUFFERED:
                self._pause_reading()
            cycle.wake()

    def on_message_complete(self) -> None:
        if cycle := self._incoming:
            self._incoming, self._url, self._headers, self._head_bytes = None, b"", [], 0
            cycle.complete, cycle.scope[WHOLE_REQUEST] = True, cycle
            cycle.wake()

    def default_headers(self) -> list[tuple[bytes, bytes]]:
        return self._server.default_headers

    def resume_reading(self) -> None:
        if self._paused and len(self._cycles) < 2 and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def retire(self, within: float) -> None:
        """The server is about to stop: tell the client to close, with the next reply."""
        self.closing = True

    def shutdown(self) -> None:
        self.closing = True
        self._loop.call_later(_LAST_CALL, self._close_if_unused)

    def _close_if_unused(self) -> None:
        if not self._cycles:
            self.transport.close()

    async def _answer_requests(self) -> None:
        app, cycles, transport = self._config.loaded_app, self._cycles, self.transport
        while not transport.is_closing():
            if not cycles:
                await self._arrival
                self._arrival = self._loop.create_future()
                continue
            cycle = cycles[0]
            try:
                await app(cycle.scope, cycle.receive, cycle.send)
            except Exception:
                logger.exception("a reply could not be sent")
            cycles.popleft()
            if not (cycle.replied and cycle.keep_alive):
                transport.close()
            cycle.chunks.clear()
            cycle.scope.pop(WHOLE_REQUEST, None)  # or only the collector could free it
            self._idle_since = self._loop.time()
            if self._paused:
                self.resume_reading()

    def _pause_reading(self) -> None:
        if not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def _close_if_idle(self) -> None:
        """Also ends a client that never finishes its headers, or that has stopped reading its reply."""
        limit, now, unsent = self._config.timeout_keep_alive, self._loop.time(), self.transport.get_write_buffer_size()
        if unsent != self._unsent or (self._cycles and not unsent):
            self._idle_since, self._unsent = now, unsent
        if now - self._idle_since < limit - 0.01:
            self._timer = self._loop.call_later(self._idle_since + limit - now, self._close_if_idle)
        else:
            self.transport.abort()

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 this way. The parser stops at the offer, so parse the request again without."""
        method, headers = self._parser.get_method(), [pair for pair in self._headers if pair[0] != b"upgrade"]
        if len(headers) == len(self._headers):
            self._refuse(b"400 Bad Request", "invalid_input", "this server is not a proxy")
            return
        head = b"\r\n".join([b"%b %b HTTP/1.1" % (method, self._url), *map(b": ".join, headers), b"", b""])
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", []
        self.data_received(head + rest)

    def _refuse(self, status: bytes, code: str, message: str) -> None:
        if self._cycles and self._cycles[0].complete:  # a good request came first, and is still owed its reply
            self._cycles[0].keep_alive = False
            self._pause_reading()
        elif not self.transport.is_closing():
            body = orjson.dumps({"error": message, "code": code})
            fields = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close" % len(body)
            self.transport.write(b"HTTP/1.1 %b\r\n%b\r\n\r\n%b" % (status, fields, body))
            self.transport.close()
