"""`modelpool key`."""

from modelpool.runtime.core.errors import NotFoundError, quote
from modelpool.service.cli.releases import DEFAULT_URL, Url


def key(url: Url = DEFAULT_URL) -> None:
    """Print the admin key that a server on this machine made for itself."""
    from modelpool.service.client.auth import local_admin_key
    from modelpool.service.client.client import parse_url

    if (found := local_admin_key(parse_url(url))) is None:
        raise NotFoundError(
            f"no admin key was made for {quote(url)}; a server makes one only if it has no --admin-key, "
            "and only its own user on its own machine can read it, by a loopback URL"
        )
    print(found)
