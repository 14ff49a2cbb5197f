"""A copy of a model's files that never changes, so that workers can map it, and a replacement loads the same model."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.engines import companions
from modelpool.runtime.system.cache import Cache, kept
from modelpool.runtime.system.fingerprint import digest


class PrivateCopy:
    """In the cache if that can be written, and otherwise in a temporary folder. It lasts as long as this object."""

    def __init__(self, source: Path | bytes, suffix: str, cache: Cache | None, also: Sequence[Path] = ()) -> None:
        files: dict[Path, Path | bytes] = {Path(f"model{suffix}"): source}
        if isinstance(source, Path):
            folder = source.absolute().parent  # whose name is kept, since a handler may go by it
            files = {
                folder.name / file.relative_to(source.parent): file for file in (source, *companions(source), *also)
            }
        self._digest = digest(files.values())
        key = digest([repr((self._digest, list(files))).encode()])
        self._holder, folder = kept(cache, lambda: key, lambda folder: self._write(files, folder))
        self.path = folder / next(iter(files))

    def close(self) -> None:
        if isinstance(self._holder, tempfile.TemporaryDirectory):
            self._holder.cleanup()
        self._holder = None

    def _write(self, files: dict[Path, Path | bytes], folder: Path) -> None:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                shutil.copyfile(content, folder / name)
                (folder / name).chmod(content.stat().st_mode & 0o555 | 0o444)
        if digest(folder / name for name in files) != self._digest:
            raise LoadError("it changed while it was being read; load it again once it is whole")
