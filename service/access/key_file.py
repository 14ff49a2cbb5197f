"""A server that is given no admin key generates one, and keeps it in a file that only its user can read."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

from platformdirs import user_state_path

logger = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_admin_key(port: int) -> str | None:
    with suppress(OSError):
        return _path(port).read_text()
    return None


@contextmanager
def publishing_admin_key(port: int, key: str | None) -> Iterator[None]:
    """Keeps the key in its file during the block. It first removes any file that a killed server left."""
    path = _path(port)
    with suppress(OSError):
        path.unlink()
    if key is None:
        yield
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:  # which only we can read
            file.write(key)
        Path(file.name).replace(path)
    except OSError as error:
        logger.warning("admin routes need --admin-key, since %s can't be written: %s", path, error.strerror)
    try:
        yield
    finally:
        if read_admin_key(port) == key:  # the next server may have taken the port while this one drained
            path.unlink(missing_ok=True)


def _path(port: int) -> Path:
    return user_state_path("modelpool") / f"admin-key-{port}"
