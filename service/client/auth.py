"""Which key a request carries."""

from collections.abc import Generator

import httpx

from modelpool.service.key_file import is_loopback, read_admin_key


def local_admin_key(url: httpx.URL) -> str | None:
    """The key that a server on this machine made for itself. It changes at each start, so it is never kept."""
    return read_admin_key(url.port or (443 if url.scheme == "https" else 80)) if is_loopback(url.host) else None


class LocalAdminKey(httpx.Auth):
    """Sends a local server's own admin key if the caller gave no key, or gave one that admin routes refuse."""

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        has_a_key = "authorization" in request.headers
        if has_a_key and (yield request).status_code != httpx.codes.FORBIDDEN:
            return
        if key := local_admin_key(request.url):
            request.headers["authorization"] = f"Bearer {key}"
        if key or not has_a_key:
            yield request
