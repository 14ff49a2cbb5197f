"""Checks API keys and admin keys."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import SecretStr

from modelpool.runtime.core.errors import LoadError
from modelpool.service.errors import ForbiddenError, UnauthorizedError
from modelpool.service.settings import Settings

_OPEN_PATHS = {"/healthz", "/readyz", "/health", "/v2/health/live", "/v2/health/ready", "/ping"}
_OPEN_PATHS |= {"/version", "/", "/docs", "/openapi.json"}
_OPEN_FOLDERS = ("/docs/", "/console/")
_HINT = "if the server was given none, `modelpool key` prints the one that it made"


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._api = _read_keys(settings.api_key, settings.api_key_file)
        self._admin = _read_keys(settings.admin_key, settings.admin_key_file)
        self._any = self._api | self._admin
        self.required = bool(self._api)
        self.in_use = bool(self._any)

    def check(self, path: str, headers: Mapping[bytes, bytes]) -> None:
        """Raises unless the path is public, or the request has an API key or an admin key."""
        if _key_given(headers) not in self._any and path not in _OPEN_PATHS and not path.startswith(_OPEN_FOLDERS):
            raise UnauthorizedError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    def owner(self, headers: Mapping[bytes, bytes]) -> bytes:
        """Whose sessions a request may use. Where no key is needed, all callers are one."""
        return _key_given(headers) if self.required else b""

    def check_admin(self, headers: Mapping[bytes, bytes]) -> None:
        """Local callers need the key too, since a proxy on this machine makes every caller look local."""
        if (given := _key_given(headers)) in self._admin:
            return
        if not self._admin:
            raise ForbiddenError("admin routes are closed, since the app has no admin key; set MODELPOOL_ADMIN_KEY")
        if given in self._api:
            raise ForbiddenError(f"this route needs the admin key, not the API key; {_HINT}")
        raise UnauthorizedError(f"the admin key is missing or wrong; send it as `Authorization: Bearer KEY`; {_HINT}")


def _key_given(headers: Mapping[bytes, bytes]) -> bytes:
    """A set compares bytes only once their seeded hashes match, so the time that it takes tells nothing of a key."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _read_keys(key: SecretStr | None, file: Path | None) -> set[bytes]:
    keys = [] if key is None else [key.get_secret_value().strip()]
    if file is not None:
        try:
            keys += [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()] or [""]
        except OSError as error:
            raise LoadError(f"{file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise LoadError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    if not all(key and key.isprintable() for key in keys):
        raise LoadError("a key or key file is empty, or holds a control character")
    return {key.encode() for key in keys}
