"""Where a source's versions are kept. Each change is one step, so a crash leaves the old state or the new."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modelpool.runtime.errors import ConflictError
from modelpool.runtime.repository.places import CANDIDATES, PUSHED, WITHDRAWN, highest_version
from modelpool.runtime.repository.settings_file import set_line

_DRAFT = ".draft-"
_SECONDS_UNTIL_ABANDONED = 3600  # a younger draft may be another replica's


class Store:
    """A folder on this machine. Its methods block, and take paths within the folder."""

    is_whole = False
    """Whether the files that a scan finds are known to be complete."""

    def refresh(self) -> None:
        """Brings the folder up to date, if it is a copy."""

    def add(self, folder: Path, home: Path, as_candidate: bool) -> int:
        """Makes a draft the next version, and returns its number."""
        (folder / PUSHED).touch()
        for file in filter(Path.is_file, folder.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        version = highest_version(home) + 1 if as_candidate else highest_version(home, 0) + 1
        while True:
            try:
                self.move(folder, target := home / (CANDIDATES if as_candidate else "") / str(version))
            except OSError:
                if not target.exists():
                    raise
                version, as_candidate = version + 1, True  # another server took the number
            else:
                return version

    def move(self, folder: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(beside_if_withdrawn(target) if target.exists() else target)

    def delete(self, folder: Path) -> None:
        with draft(folder.parents[1]) as hidden:
            folder.rename(hidden / folder.name)

    def set_line(self, path: Path, key: str, fields: Mapping[str, Any] | None) -> None:
        set_line(path, key, fields)

    def put(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)


def beside_if_withdrawn(taken: Path) -> Path:
    """A number may be withdrawn twice, if someone has put it back by hand. Both are kept."""
    return taken.with_name(f"{taken.name}.{uuid.uuid4().hex[:8]}") if taken.parent.name == WITHDRAWN else taken


@contextmanager
def draft(home: Path) -> Iterator[Path]:
    """A hidden folder to write a version in. It is removed unless it is moved."""
    folder = home / f"{_DRAFT}{uuid.uuid4().hex}"
    for other in home.glob(f"{_DRAFT}*"):
        with suppress(OSError):
            if time.time() - max(one.stat().st_mtime for one in (other, *other.iterdir())) > _SECONDS_UNTIL_ABANDONED:
                shutil.rmtree(other)
    try:
        with writing():
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConflictError(f"the model's folder can't be changed: {error.strerror}") from None
