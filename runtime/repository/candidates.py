"""Writes and promotes candidate versions. Each step is one rename, so no reader sees a part of a version."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelpool.runtime.errors import ConflictError, quote
from modelpool.runtime.handlers.source import own_modules
from modelpool.runtime.pretrained.folder import descriptions_of
from modelpool.runtime.repository.layout import CANDIDATES, ModelFile, highest_version
from modelpool.runtime.training_records import TrainingRecord

RECORD = "training.json"
_DRAFT = ".draft-"
_SECONDS_UNTIL_ABANDONED = 3600  # a younger draft may be another replica's


def check_trainable(parent: ModelFile) -> None:
    if parent.folder is None or not parent.is_exact:
        folder = parent.home.name if parent.home.is_dir() else parent.name
        moved = quote(f"{folder}/{parent.version}/model{parent.path.suffix}")
        raise ConflictError(
            f"model {quote(parent.name)} is not in the versioned layout, so a candidate has no place; "
            f"move {quote(parent.path.name)} to {moved} in a served folder"
        )
    if not os.access(parent.home, os.W_OK):
        raise ConflictError(f"the folder of model {quote(parent.name)} is read-only, so a candidate can't be written")


@contextmanager
def draft(home: Path) -> Iterator[Path]:
    """A hidden folder to write a version in. It is removed unless it is published."""
    folder = home / f"{_DRAFT}{uuid.uuid4().hex}"
    for other in home.glob(f"{_DRAFT}*"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                shutil.rmtree(other)
    try:
        with _writing():
            folder.mkdir()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def own_files(version: ModelFile) -> dict[Path, bytes]:
    """The example, handler and task files that belong to this version alone, so that a candidate needs copies."""
    wanted = [*filter(None, [version.example]), *(own_modules(version.handler) if version.handler else ())]
    folder, files = version.folder or version.path, {}
    for path in (*wanted, *descriptions_of(version.path)):
        with suppress(OSError, ValueError):
            files[path.relative_to(folder)] = path.read_bytes()
    return files


def publish(folder: Path, home: Path, record: TrainingRecord, files: dict[Path, bytes]) -> int:
    """Makes a draft the next candidate, and returns its version."""
    with (folder / RECORD).open("w", encoding="utf-8") as file:
        file.write(record.model_dump_json(indent=2))
        file.flush()
        os.fsync(file.fileno())
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    version = highest_version(home) + 1
    (home / CANDIDATES).mkdir(exist_ok=True)
    folder.rename(home / CANDIDATES / str(version))
    return version


def promote(candidate: ModelFile) -> None:
    assert candidate.folder is not None
    with _writing():
        candidate.folder.rename(candidate.home / str(candidate.version))


def record_of(file: ModelFile) -> TrainingRecord | None:
    """None for a version that was made in another way."""
    with suppress(OSError, ValueError):
        return TrainingRecord.model_validate_json(((file.folder or file.home) / RECORD).read_text("utf-8-sig"))
    return None


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConflictError(f"the model's folder can't be changed: {error.strerror}") from None
