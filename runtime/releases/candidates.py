"""What goes in a trained candidate's folder beside its model."""

import os
from contextlib import suppress
from pathlib import Path

from modelpool.runtime.core.errors import ConflictError, quote
from modelpool.runtime.engines import engines_for
from modelpool.runtime.releases.training_records import TrainingRecord, learner_for
from modelpool.runtime.sources.layout import StoredVersion

RECORD = "training.json"


def check_trainable(parent: StoredVersion) -> None:
    """What can be told without opening the model."""
    learner_for(next((engine.name for engine in engines_for(parent.manifest.main)), "Python"))
    if parent.folder is None:
        folder = parent.home.name if parent.home.is_dir() else parent.name
        moved = quote(f"{folder}/{parent.number}/model{parent.manifest.main.suffix}")
        raise ConflictError(
            f"model {quote(parent.name)} is not in the versioned layout, so a candidate has no place; "
            f"move {quote(parent.manifest.main.name)} to {moved} in a served folder"
        )
    if not os.access(parent.home, os.W_OK):
        raise ConflictError(f"the folder of model {quote(parent.name)} is read-only, so a candidate can't be written")


def own_files(version: StoredVersion) -> dict[Path, bytes]:
    """The example, handler and task files that belong to this version alone, so that a candidate needs copies."""
    manifest, files = version.manifest, {}
    folder = version.folder or manifest.main
    for path in manifest.stamps.keys() - {manifest.main, *manifest.companions}:
        with suppress(OSError, ValueError):
            files[path.relative_to(folder)] = path.read_bytes()
    return files


def complete(folder: Path, record: TrainingRecord, files: dict[Path, bytes]) -> None:
    for name, content in (files | {Path(RECORD): record.model_dump_json(indent=2).encode()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def record_of(file: StoredVersion) -> TrainingRecord | None:
    """None for a version that was made in another way."""
    with suppress(OSError, ValueError):
        return TrainingRecord.model_validate_json(((file.folder or file.home) / RECORD).read_text("utf-8-sig"))
    return None
