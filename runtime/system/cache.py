"""A bounded folder of files that were slow to make. Several processes may share it."""

import logging
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from modelpool.runtime.system.fingerprint import digest

logger = logging.getLogger(__name__)

DEFAULT_CACHE_BYTES = 10 * 2**30
ENVIRONMENTS = "environments"
"""Their folder, inside the cache's."""
_SEAL = "checksum"
_PARTIAL = "partial-"
_OURS = re.compile(rf"[0-9a-f]{{32}}|{_PARTIAL}\w+")


def users_cache_folder() -> Path:
    return user_cache_path("modelpool")


class Entry:
    """A folder that no process evicts until this object is released, or dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        descriptor = os.open(folder, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # some network mounts have no locks
            _lock(descriptor, alone=False)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class Cache:
    folder: Path
    max_bytes: int = DEFAULT_CACHE_BYTES

    @property
    def entries(self) -> Path:
        return self.folder / "optimised"

    def entry(self, key: str, fill: Callable[[Path], None]) -> Entry:
        """The entry for a digest, made by `fill` if it is missing or damaged. Raises OSError if it can't be kept."""
        folder = self.entries / key
        if entry := self._open_if_whole(folder):
            return entry
        folder.parent.mkdir(parents=True, exist_ok=True)
        entry = Entry(Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=folder.parent)))
        try:
            fill(entry.folder)
            self._seal(entry.folder)
            entry.folder.chmod(0o755)
            entry.folder = entry.folder.rename(folder)
        except OSError:
            entry.discard()
            if rival := self._open_if_whole(folder):  # another process made it meanwhile
                return rival
            raise
        except BaseException:
            entry.discard()
            raise
        self.evict()
        return entry

    def evict(self) -> None:
        """Removes what dead processes left half-made, then the least recently used entries."""
        with suppress(OSError):  # another process is evicting too
            sizes = {folder: self._size(folder) for folder in self.entries.iterdir() if _OURS.fullmatch(folder.name)}
            total = sum(sizes.values())
            for folder in sorted(sizes, key=lambda folder: folder.stat().st_mtime):
                if (total > self.max_bytes or folder.name.startswith(_PARTIAL)) and _remove_if_unused(folder):
                    total -= sizes[folder]

    def _open_if_whole(self, folder: Path) -> Entry | None:
        if not folder.exists():
            return None
        with suppress(OSError):
            entry = Entry(folder)
            if self._is_whole(folder):
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(folder)
                return entry
        logger.warning("a damaged entry in the load cache is being rebuilt")
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def _seal(self, folder: Path) -> None:
        (folder / _SEAL).write_text(_checksum(folder))
        if _size(folder) > self.max_bytes:
            raise OSError(f"the optimised model is larger than the cache's bound of {self.max_bytes} bytes")

    def _is_whole(self, folder: Path) -> bool:
        return (folder / _SEAL).read_bytes() == _checksum(folder).encode()

    def _size(self, folder: Path) -> int:
        return _size(folder)


class EnvironmentCache(Cache):
    """Virtual environments have too many files to read at each load, so a seal holds only their size.

    One that is over the bound stays for as long as it is in use.
    """

    @property
    def entries(self) -> Path:
        return self.folder

    def _seal(self, folder: Path) -> None:
        (folder / _SEAL).write_text(str(_size(folder)))

    def _is_whole(self, folder: Path) -> bool:
        return self._size(folder) > 0

    def _size(self, folder: Path) -> int:
        with suppress(OSError, ValueError):
            return int((folder / _SEAL).read_text())
        return 0


def _remove_if_unused(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _lock(descriptor, alone=True)
        (folder / _SEAL).unlink(missing_ok=True)  # first, in case we are killed midway
        shutil.rmtree(folder, ignore_errors=True)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True


def _lock(descriptor: int, alone: bool) -> None:
    import fcntl  # Windows has none, and its clients import this package

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)


def _checksum(folder: Path) -> str:
    return digest(sorted(file for file in folder.rglob("*") if file.is_file() and file.name != _SEAL))


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def kept(cache: Cache | None, key: Callable[[], str], fill: Callable[[Path], None]) -> tuple[object, Path]:
    """A filled folder, which lasts as long as the first result: in the cache if that can be written, or temporary."""
    if cache is not None:
        with suppress(OSError):
            entry = cache.entry(key(), fill)
            return entry, entry.folder
    temporary = tempfile.TemporaryDirectory(prefix="modelpool-")
    fill(Path(temporary.name))
    return temporary, Path(temporary.name)
