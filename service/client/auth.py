"""Finds and sends the admin key that a local server generated."""

from collections.abc import Generator

import httpx

from modelpool.service.access.key_file import is_loopback, read_admin_key


def local_admin_key(url: httpx.URL) -> str | None:
    """The key that a server on this machine made for itself. It changes at each start, so it is never kept."""
    return read_admin_key(url.port or (443 if url.scheme == "https" else 80)) if is_loopback(url.host) else None


class LocalAdminKey(httpx.Auth):
    """Sends a local server's own admin key if the caller gave no key, or gave one that admin routes refuse."""

    _prefers_local = False

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        key = local_admin_key(request.url) if self._prefers_local or not given else None
        reply = yield _with_key(request, key)
        local = local_admin_key(request.url) if reply.status_code == httpx.codes.FORBIDDEN else None
        if local not in (None, key, given):
            self._prefers_local = True
            yield _with_key(request, local)


def _with_key(request: httpx.Request, key: str | None) -> httpx.Request:
    if key:
        request.headers["authorization"] = f"Bearer {key}"
    return request
