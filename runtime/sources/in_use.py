"""A loaded handler may open its files at any time, so its folder must stay until every server has unloaded it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modelpool.runtime.sources.handler_code import FILE as HANDLER


@contextmanager
def using(folder: Path) -> Iterator[None]:
    with ExitStack() as opened:
        for path in _lockable(folder):
            with suppress(OSError):  # a file system without locks still serves
                opened.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def is_in_use(folder: Path) -> bool:
    with ExitStack() as opened:
        for path in _lockable(folder):
            # NFS gives an exclusive lock only on a file that is open for writing.
            mode = os.O_RDWR if path.is_file() and os.access(path, os.W_OK) else os.O_RDONLY
            try:
                opened.callback(os.close, descriptor := os.open(path, mode))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            except OSError:
                continue
    return False


def _lockable(folder: Path) -> list[Path]:
    """A lock on the folder outlasts an edit of the handler, and one on the handler reaches other machines."""
    return [] if folder.is_symlink() else [path for path in (folder, folder / HANDLER) if not path.is_symlink()]
