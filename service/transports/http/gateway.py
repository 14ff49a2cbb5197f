"""What every HTTP request goes through: the checks of origin and key, the sending of the reply, and observers."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlencode

from modelpool.service.access.key_file import is_loopback
from modelpool.service.dialects.call import Headers, Reply
from modelpool.service.dialects.routes import Match
from modelpool.service.errors import CallerLeftError
from modelpool.service.formats.compression import compress, is_worth_compressing
from modelpool.service.inference.infer import Inference, infer
from modelpool.service.inference.state import Service
from modelpool.service.transports.http.exchange import Exchange
from modelpool.service.transports.http.origins import Origins
from modelpool.service.transports.http.uploads import Uploads

_QUICK_TO_COMPRESS = 16 * 1024


class Gateway:
    """Whoever makes an Exchange ends it here once, through `infer`, `respond`, `close` or `observe`."""

    def __init__(self, service: Service) -> None:
        self.service, settings = service, service.settings
        self.keys, self.observe = service.keys, service.observe
        self.uploads = Uploads(service.byte_budget, service.scheduler, settings.upload_timeout)
        self._origins = Origins(settings.allow_origin, is_loopback(settings.host) and not self.keys.required)

    def admit(self, exchange: Exchange) -> Reply | None:
        """Raises for a caller who may not call. Returns the reply to a browser's preflight request."""
        headers = exchange.headers
        # After DNS rebinding, a page's GET has no Origin and no Sec-Fetch headers. Only its User-Agent tells it from
        # a plain client behind a local proxy, whose Host is as foreign.
        from_browser = b"origin" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/")
        if from_browser and (preflight := self._origins.admit(exchange)):
            return preflight
        if self.keys.required:
            self.keys.check(exchange.path, headers)
        return None

    def infer(self, exchange: Exchange, route: Match, body: bytes) -> Inference:
        call = route[0](route[1], exchange.query, exchange.headers, body)
        return infer(self.service, call, exchange, partial(self.respond, exchange), exchange)

    def respond(self, exchange: Exchange, result: Reply | Exception) -> None:
        if exchange.is_streaming:
            self._end_stream(exchange, result)
            return
        if isinstance(result, Exception):
            if isinstance(result, CallerLeftError):
                self.close(exchange)
            else:
                self._finish(exchange, *exchange.describe_error(result, *self.service.explain(exchange, result)))
            return
        if exchange.trace_id:
            result[0].append((b"x-trace-id", exchange.trace_id.encode()))
        if exchange.remarks:
            result[0].extend(as_headers(exchange.remarks))
        headers, body = result
        coding = exchange.headers.get(b"accept-encoding")
        if not (coding and is_worth_compressing(body, exchange.headers)):
            self._finish(exchange, 200, result)
            return
        headers = [*headers, (b"content-encoding", coding), (b"vary", b"accept-encoding")]
        if len(body) <= _QUICK_TO_COMPRESS:
            self._finish(exchange, 200, (headers, compress(body, coding)))
        else:
            work = self.service.scheduler.compute(partial(compress, body, coding))
            work.add_done_callback(partial(self._finish_compressed, exchange, headers))

    def close(self, exchange: Exchange) -> None:
        if exchange.held_bytes:
            self.service.byte_budget.set_share(exchange, 0)
        self.observe([exchange])

    def _finish(self, exchange: Exchange, status: int, reply: Reply) -> None:
        exchange.status = status
        exchange.send(status, exchange.with_own_headers(reply[0]), reply[1])
        self.close(exchange)

    def _end_stream(self, exchange: Exchange, result: Reply | Exception) -> None:
        """Observers see an error's own status, although the caller has had a 200."""
        if not isinstance(result, Exception):
            exchange.status = 200
            exchange.send_part(None, result[1], True)
        elif not isinstance(result, CallerLeftError):
            exchange.status, (_, body) = exchange.describe_error(result, *self.service.explain(exchange, result))
            exchange.send_part(None, b"event: error\ndata: %b\n\n" % body, True)
        self.close(exchange)

    def _finish_compressed(self, exchange: Exchange, headers: Headers, work: asyncio.Future[bytes]) -> None:
        if isinstance(error := work.exception(), Exception):
            self.respond(exchange, error)
        else:
            self._finish(exchange, 200, (headers, work.result()))


def as_headers(remarks: Mapping[str, Any]) -> Iterator[tuple[bytes, bytes]]:
    if "truncated" in remarks:
        yield b"x-truncated", b"%d" % len(remarks["truncated"])
    if "unseen" in remarks:
        yield b"x-unseen", urlencode(remarks["unseen"]).encode()
    if "members" in remarks:
        yield b"x-members", urlencode(remarks["members"]).encode()
