"""CORS, and the protection against cross-site requests and DNS rebinding."""

from collections.abc import Collection
from typing import Any

from starlette.middleware.cors import CORSMiddleware

from modelpool.runtime.core.errors import quote
from modelpool.service.access.key_file import is_loopback
from modelpool.service.dialects.call import Reply
from modelpool.service.errors import ForbiddenError
from modelpool.service.transports.http.exchange import Exchange

_EXPOSED = (
    b"retry-after, x-request-id, x-trace-id, x-truncated, x-members, x-model, x-model-version, "
    b"inference-header-content-length"
)


class Origins:
    def __init__(self, allowed: Collection[str], local_only: bool) -> None:
        """`local_only` is for a server that nothing but its loopback address protects."""
        self._allowed = {origin.lower().rstrip("/") for origin in allowed}
        self._local_only = local_only and "*" not in self._allowed

    def admit(self, exchange: Exchange) -> Reply | None:
        """Raises for a page that isn't allowed. Returns the reply to a preflight request."""
        origin, host, site, mode = (
            exchange.headers.get(name, b"").decode("latin-1").lower()
            for name in (b"origin", b"host", b"sec-fetch-site", b"sec-fetch-mode")
        )
        if origin and not self._allowed.isdisjoint((origin, "*")):
            return self._allow(exchange)
        as_sent = exchange.headers.get(b"origin", b"").decode("latin-1")
        if origin and any(cors.is_allowed_origin(as_sent) for cors in exchange.cors):
            return None
        if origin and site != "same-origin" and origin.partition("://")[2] != host:
            raise ForbiddenError(f"pages from {quote(origin)} are not allowed; see --allow-origin")
        if not origin and site in ("cross-site", "same-site") and mode != "navigate":
            raise ForbiddenError("pages from other origins are not allowed; see --allow-origin")
        # DNS rebinding: a site can point its own name at 127.0.0.1, and its pages then look like ours.
        name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
        named = not self._allowed.isdisjoint((f"http://{host}", f"https://{host}"))
        if self._local_only and not (is_loopback(name) or name.endswith(".localhost") or named):
            raise ForbiddenError(
                f"a browser may reach this server as {quote(host)} only with --allow-origin or --api-key"
            )
        return None

    def _allow(self, exchange: Exchange) -> Reply | None:
        headers = exchange.headers
        exchange.origin_headers = [
            (b"access-control-allow-origin", headers[b"origin"]),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]
        if exchange.verb != "OPTIONS" or b"access-control-request-method" not in headers:
            return None
        permitted = [
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"600"),
        ]
        return permitted, b""


def cors_middleware(send: Any, *apps: Any) -> list[CORSMiddleware]:
    """The CORSMiddleware that a user has added to these apps, or wrapped around ours. It writes its own headers."""
    added = ((app, *one) for app in apps for one in getattr(app, "user_middleware", ()))
    found = [
        kind(app, *arguments, **keywords)
        for app, kind, arguments, keywords in added
        if isinstance(kind, type) and issubclass(kind, CORSMiddleware)
    ]
    wrapper = getattr(getattr(send, "func", None), "__self__", None)  # it hands us a method of its own to send with
    return [*found, wrapper] if isinstance(wrapper, CORSMiddleware) else found
