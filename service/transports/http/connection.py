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
from modelpool.service.dialects.call import Headers
from modelpool.service.dialects.routes import Match, match_route
from modelpool.service.transports.http.base_connection import BaseConnection, Request
from modelpool.service.transports.http.cycle import Cycle
from modelpool.service.transports.http.direct import Direct, SmallHead
from modelpool.service.transports.http.gateway import Gateway
from modelpool.service.transports.http.turn import Turn

MAX_HEAD_BYTES = 64 * 1024
_MAX_CACHED_HEADS, _LONGEST_CACHED_HEAD = 1024, 2048
_NEED_ASGI = frozenset({b"expect", b"content-encoding"})
_NOT_HTTP = 400, "invalid_input", "the request is not valid HTTP/1.1"
_TOO_LONG = 413, "too_large", f"the headers are over {MAX_HEAD_BYTES} bytes"


class _Url(NamedTuple):
    path: str
    query: bytes
    route: Match | None


class Connection(BaseConnection):
    """uvicorn makes one for each socket. httptools calls the `on_` methods."""

    def __init__(
        self,
        gateway: Gateway,
        turn: Turn,
        heads: dict[bytes, SmallHead],
        config: Config,
        server_state: ServerState,
        **_: Any,
    ) -> None:
        super().__init__(gateway, server_state)
        self._start = turn.add
        self._heads = heads
        """A cache of parsed request heads by their text, which all connections share."""
        self._last_head: SmallHead | None = None
        self._heads_parsed = 0
        self._is_inside_a_request = False
        self._app = config.loaded_app
        self._largest_direct = min(SMALL, gateway.service.byte_budget.max_body)
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: Headers = []
        self._head_bytes = 0
        self._bytes_without_progress = 0
        """The parser buffers a header until it ends, so only this count reveals an endless one."""

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        del self._parser  # which refers back to us

    def data_received(self, data: bytes) -> None:
        """Skips the parser if `data` is one whole request whose head is in the cache."""
        if self.hung_up or self._refusal:
            self.active_at = perf_counter()
            return
        if self._requests or self._is_inside_a_request or self.held_bytes:
            self._parse(data)
            return
        text, _, body = data.partition(b"\r\n\r\n")
        if (head := self._heads.get(text)) and len(body) == head.length:
            self._requests.append(request := Direct(head, self, body))
            self._start(request)
            return
        self._last_head, before = None, self._heads_parsed
        self._parse(data)
        head, just_one = self._last_head, self._heads_parsed == before + 1 and not self._is_inside_a_request
        if head and just_one and len(body) == head.length and len(text) < _LONGEST_CACHED_HEAD:
            if len(self._heads) >= _MAX_CACHED_HEADS:
                self._heads.clear()
            self._heads[text] = head

    def _parse(self, data: bytes | memoryview) -> None:
        self._bytes_without_progress += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :] if self._ignore_upgrade() else b""
            except httptools.HttpParserError:
                self._refuse(_TOO_LONG if self._head_bytes > MAX_HEAD_BYTES else _NOT_HTTP)
                return
        if max(self._bytes_without_progress, self._head_bytes) > MAX_HEAD_BYTES:
            self._refuse(_TOO_LONG)
        elif self._incoming is not None or len(self._requests) > 1:
            self._advance()

    def on_message_begin(self) -> None:
        self._is_inside_a_request = True

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        """Trailers come here too."""
        self._headers.append((name.lower(), value.rstrip()))
        self._head_bytes += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        parser, self._head_bytes = self._parser, self._head_bytes + len(self._url)
        if self._head_bytes > MAX_HEAD_BYTES:
            raise OverflowError
        if parser.should_upgrade():
            return
        url, headers, verb = _read_url(self._url), dict(self._headers), parser.get_method()
        keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        is_small = 0 < int(headers.get(b"content-length", 0)) <= self._largest_direct
        request: Request
        if url.route and verb == b"POST" and is_small and _NEED_ASGI.isdisjoint(headers):
            self._last_head = SmallHead(url.path, url.query, headers, url.route, keep_alive)
            request = Direct(self._last_head, self).arriving(self._start)
        else:
            request = Cycle(self, self._app, self._scope(verb.decode(), url), keep_alive)
        self._heads_parsed += 1
        self._incoming, self._headers, self._url, self._bytes_without_progress = request, [], b"", 0
        self._requests.append(request)

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0
        if self._incoming is not None:
            self._incoming.chunks.append(body)

    def on_message_complete(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            raise OverflowError
        if self._url:  # an offer to upgrade, which is about to be parsed again
            return
        request, self._incoming, self._head_bytes, self._bytes_without_progress = self._incoming, None, 0, 0
        self._headers, self._is_inside_a_request = [], False
        if request is not None:
            request.complete = True
            if self._requests[0] is request and not (self.held_bytes or self.hung_up):
                request.advance()

    def _scope(self, verb: str, url: _Url) -> dict[str, Any]:
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": self._parser.get_http_version(),
            "scheme": "https" if self.transport.get_extra_info("sslcontext") else "http",
            "server": (self.transport.get_extra_info("sockname") or ())[:2] or None,
            "client": self.peer,
            "method": verb,
            "root_path": "",
            "path": url.path,
            "query_string": url.query,
            "headers": self._headers,
        }

    def _ignore_upgrade(self) -> bool:
        """Java's client offers HTTP/2 this way. The parser stops at the offer, so parse the head again without it."""
        verb, headers = self._parser.get_method(), [pair for pair in self._headers if pair[0] != b"upgrade"]
        if verb == b"CONNECT":
            self._refuse((400, "invalid_input", "this server is not a proxy"))
            return False
        head = b"\r\n".join([b"%b %b HTTP/1.1" % (verb, self._url), *map(b": ".join, headers), b"", b""])
        self._parser, self._url, self._headers, self._head_bytes = httptools.HttpRequestParser(self), b"", [], 0
        self._parse(head)
        return not self._refusal


@lru_cache(maxsize=256)
def _read_url(target: bytes) -> _Url:
    url = httptools.parse_url(target)
    path = unquote((url.path or b"/").decode())
    return _Url(path, url.query or b"", match_route(path))
