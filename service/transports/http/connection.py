"""One client's connection: parses its requests with httptools, and queues them.

uvicorn's own class spends a task, a timer and two writes on each request, which is more than a small model's run.
"""

from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import unquote

import httptools
from uvicorn import Config
from uvicorn.server import ServerState

from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.routes import Match, match_route
from modelpool.service.transports.http.base_connection import BaseConnection, Request
from modelpool.service.transports.http.batches import Batches
from modelpool.service.transports.http.cycle import Cycle
from modelpool.service.transports.http.direct import Direct
from modelpool.service.transports.http.gateway import Gateway

MAX_HEAD_BYTES = 64 * 1024
_NOT_HTTP = 400, "invalid_input", "the request is not valid HTTP/1.1"
_TOO_LONG = 413, "too_large", f"the headers are over {MAX_HEAD_BYTES} bytes"


class _Url(NamedTuple):
    path: str
    query: bytes
    route: Match | None


class Connection(BaseConnection):
    """uvicorn makes one for each socket. httptools calls the `on_` methods."""

    def __init__(self, gateway: Gateway, batches: Batches, config: Config, server_state: ServerState, **_: Any) -> None:
        super().__init__(gateway, server_state)
        self._start = batches.add
        self._url: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        # Methods of ours would cost a tenth of a small request.
        self.on_url, self.on_header = self._url.append, self._fields.__setitem__
        self._app = config.loaded_app
        self._largest_direct = min(SMALL, gateway.service.byte_budget.max_body)
        self._parser = httptools.HttpRequestParser(self)
        self._bytes_without_progress = 0
        """The parser buffers a header until it ends, so only this count reveals an endless one."""
        self._bytes_unmeasured = self._last_read = 0
        """No head can be longer than the first, so few need measuring."""

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        del self._parser  # which refers back to us

    def data_received(self, data: bytes | memoryview) -> None:
        if self.hung_up or self._refusal:
            self.active_at = perf_counter()
            return
        self._last_read = size = len(data)
        self._bytes_without_progress += size
        self._bytes_unmeasured += size
        if not self._parse(data):
            return
        if self._bytes_without_progress > MAX_HEAD_BYTES:
            self._refuse(_TOO_LONG)
        elif self._incoming is not None or len(self._requests) > 1:
            self._advance()

    def _parse(self, data: bytes | memoryview) -> bool:
        """Returns whether it was valid."""
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :] if self._ignore_upgrade() else b""
            except httptools.HttpParserError as error:
                self._refuse(_TOO_LONG if isinstance(error.__context__, OverflowError) else _NOT_HTTP)
                break
        return not self._refusal

    def on_headers_complete(self) -> None:
        parser, fields, url = self._parser, self._fields, b"".join(self._url)
        if self._bytes_unmeasured > MAX_HEAD_BYTES:
            self._bytes_unmeasured = self._last_read
            if len(b"".join((url, *fields, *fields.values()))) + 4 * len(fields) > MAX_HEAD_BYTES:
                raise OverflowError
        if parser.should_upgrade():
            return
        (path, query, route), verb = _read_url(url), parser.get_method()
        headers = {name.lower(): value.rstrip() for name, value in fields.items()}
        keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        is_small = 0 < int(headers.get(b"content-length", 0)) <= self._largest_direct
        request: Request
        if route and verb == b"POST" and is_small and b"expect" not in headers and b"content-encoding" not in headers:
            request = Direct("POST", path, query, headers, self.client)
            request.connection, request.route, request.keep_alive = self, route, keep_alive
            request.chunks, request.start = [], self._start
        else:
            request = Cycle(self, self._app, self._scope(verb.decode(), path, query, headers), keep_alive)
        self._incoming = request
        self._url.clear()
        self._requests.append(request)

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0
        if self._incoming is not None:
            self._incoming.chunks.append(body)

    def on_message_complete(self) -> None:
        if self._url:  # an offer to upgrade, which is about to be parsed again
            return
        request, self._incoming, self._bytes_without_progress = self._incoming, None, 0
        self._fields.clear()  # only now, since trailers go there too
        if request is not None:
            request.complete = True
            if self._requests[0] is request and not (self.held_bytes or self.hung_up):
                request.advance()

    def _scope(self, verb: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> dict[str, Any]:
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": self._parser.get_http_version(),
            "scheme": "https" if self.transport.get_extra_info("sslcontext") else "http",
            "server": (self.transport.get_extra_info("sockname") or ())[:2] or None,
            "client": self.peer,
            "method": verb,
            "root_path": "",
            "path": path,
            "query_string": query,
            "headers": [*headers.items()],
        }

    def _ignore_upgrade(self) -> bool:
        """Java's client offers HTTP/2 this way. The parser stops at the offer, so parse the head again without it."""
        verb = self._parser.get_method()
        headers = [pair for pair in self._fields.items() if pair[0].lower() != b"upgrade"]
        if verb == b"CONNECT":
            self._refuse((400, "invalid_input", "this server is not a proxy"))
            return False
        head = b"\r\n".join([b"%b %b HTTP/1.1" % (verb, b"".join(self._url)), *map(b": ".join, headers), b"", b""])
        self._parser = httptools.HttpRequestParser(self)
        self._url.clear()
        self._fields.clear()
        return self._parse(head)


@lru_cache(maxsize=256)
def _read_url(target: bytes) -> _Url:
    url = httptools.parse_url(target)
    path = unquote((url.path or b"/").decode())
    return _Url(path, url.query or b"", match_route(path))
