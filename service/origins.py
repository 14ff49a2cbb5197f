"""Keeps out web pages from other origins, which a visitor's browser would otherwise let reach this server."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware

from modelpool.runtime.errors import quote
from modelpool.service.errors import ForbiddenError
from modelpool.service.exchange import Exchange
from modelpool.service.keys import is_loopback

HOSTS = "modelpool.hosts"
"""In an ASGI scope: our app, and the one that it is mounted in."""
_EXPOSED = b"retry-after, x-request-id, x-trace-id, x-model, x-model-version, inference-header-content-length"


class Origins:
    def __init__(self, allowed: Collection[str], local_only: bool) -> None:
        """`local_only` is for a server that nothing but its loopback address protects."""
        self._allowed = {origin.lower().rstrip("/") for origin in allowed}
        self._local_only = local_only and "*" not in self._allowed

    async def admit(self, exchange: Exchange) -> bool:
        """Raises for a page that isn't allowed. Returns False for a preflight request, which it has answered."""
        origin, host, site, mode = (
            exchange.headers.get(name, b"").decode("latin-1").lower()
            for name in (b"origin", b"host", b"sec-fetch-site", b"sec-fetch-mode")
        )
        if origin and not self._allowed.isdisjoint((origin, "*")):
            return await self._allow(exchange)
        if origin and _cors_middleware_allows(exchange):
            return True
        if origin and site != "same-origin" and origin.partition("://")[2] != host:
            raise ForbiddenError(f"pages from {quote(origin)} are not allowed; see --allow-origin")
        if not origin and site in ("cross-site", "same-site") and mode != "navigate":
            raise ForbiddenError("pages from other origins are not allowed; see --allow-origin")
        # A site can point its own name at 127.0.0.1, and its pages then look like ours.
        name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
        named = not self._allowed.isdisjoint((f"http://{host}", f"https://{host}"))
        if self._local_only and not (is_loopback(name) or name.endswith(".localhost") or named):
            raise ForbiddenError(
                f"a browser may reach this server as {quote(host)} only with --allow-origin or --api-key"
            )
        return True

    async def _allow(self, exchange: Exchange) -> bool:
        headers = exchange.headers
        exchange.reply_headers += [
            (b"access-control-allow-origin", headers[b"origin"]),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]
        if exchange.scope["method"] != "OPTIONS" or b"access-control-request-method" not in headers:
            return True
        permitted = [
            (b"access-control-allow-methods", b"GET, POST, DELETE"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"600"),
        ]
        await exchange.reply(200, permitted, b"")
        return False


def _cors_middleware_allows(exchange: Exchange) -> bool:
    """Whether the user has let the origin in with Starlette's middleware, which then writes the headers too."""
    added = ((host, *one) for host in exchange.scope.get(HOSTS, ()) for one in getattr(host, "user_middleware", ()))
    return any(
        kind(host, *arguments, **keywords).is_allowed_origin(exchange.headers[b"origin"].decode("latin-1"))
        for host, kind, arguments, keywords in added
        if isinstance(kind, type) and issubclass(kind, CORSMiddleware)
    )
