"""Where a source's versions are kept. Each change is one step, so a crash leaves the old state or the new."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import ConflictError
from modelpool.runtime.sources.places import (
    CANDIDATES,
    NUMBERS,
    PUSHED,
    SETTINGS,
    WITHDRAWN,
    entries_in,
    highest_version,
    is_version,
)
from modelpool.runtime.sources.settings_file import set_line

_DRAFT = ".draft-"
SECONDS_UNTIL_ABANDONED = 3600  # a younger draft may be another replica's
JUST_CHANGED = "another server has just changed this model; look at its status, and try again"


class Store:
    """A folder on this machine. Its methods block, and take paths within the folder."""

    is_whole = False
    """Whether the files that a scan finds are known to be complete."""

    def refresh(self) -> None:
        """Brings the folder up to date, if it is a copy."""

    def add(self, folder: Path, home: Path, as_candidate: bool) -> int:
        """Makes a draft the next version, and returns its number. A settings file in it is for a new model."""
        (folder / PUSHED).touch()
        for file in filter(Path.is_file, folder.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        if not home.exists():
            return self._add_model(folder, home, as_candidate)
        if (folder / SETTINGS).exists():
            raise ConflictError(JUST_CHANGED)
        version = next(one for one in count(highest_version(home, int(as_candidate)) + 1) if self.claim(home, one))
        self.move(folder, home / (CANDIDATES if as_candidate else "") / str(version))
        return version

    def withdrawn(self, home: Path) -> list[int]:
        return sorted(int(entry.name) for entry in entries_in(home / WITHDRAWN) if is_version(entry.name))

    def claim(self, home: Path, version: int) -> bool:
        """Keeps the number from being given again. False if it had been claimed before."""
        (home / NUMBERS).mkdir(exist_ok=True)
        try:
            (home / NUMBERS / str(version)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def move(self, folder: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            raise ConflictError(JUST_CHANGED)
        folder.rename(beside_if_withdrawn(target) if target.exists() else target)

    def delete(self, folder: Path) -> None:
        with draft(folder.parent) as hidden:
            folder.rename(hidden / folder.name)

    def set_line(self, path: Path, key: str, fields: Mapping[str, Any] | None, version: int | None = None) -> None:
        set_line(path, key, fields, version)

    def _add_model(self, folder: Path, home: Path, as_candidate: bool) -> int:
        """Its whole folder arrives by one rename, so that the settings never come without the version."""
        if as_candidate:
            raise ConflictError("the model's folder is gone")
        with draft(home.parent) as hidden:
            self.claim(hidden, 1)
            first = folder.rename(hidden / "1")
            if (first / SETTINGS).exists():
                (first / SETTINGS).rename(hidden / SETTINGS)
            try:
                hidden.rename(home)
            except OSError:
                if not home.exists():
                    raise
                if (hidden / SETTINGS).exists():
                    raise ConflictError(JUST_CHANGED) from None
                return self.add(first, home, as_candidate=True)  # another server's push came first
        return 1


def beside_if_withdrawn(taken: Path) -> Path:
    """A number may be withdrawn twice, if someone has put it back by hand. Both are kept."""
    return taken.with_name(f"{taken.name}.{uuid.uuid4().hex[:8]}") if taken.parent.name == WITHDRAWN else taken


@contextmanager
def draft(home: Path) -> Iterator[Path]:
    """A hidden folder to write a version in. It is removed unless it is moved."""
    folder = home / f"{_DRAFT}{uuid.uuid4().hex}"
    for other in home.glob(f"{_DRAFT}*"):
        with suppress(OSError):
            if time.time() - max(one.stat().st_mtime for one in (other, *other.iterdir())) > SECONDS_UNTIL_ABANDONED:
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
        raise ConflictError(f"the model's folder can't be changed: {error.strerror or 'a copy failed'}") from None
