"""Writes a tuned choice into a model's settings file, and leaves the user's own lines as they are."""

import shutil
from pathlib import Path

import tomlkit

from modelpool.runtime.errors import LoadError
from modelpool.runtime.options import TUNABLE, Tuned, respell
from modelpool.runtime.repository.layout import ModelFile


def settings_path(file: ModelFile) -> Path:
    return file.settings or (file.home / "model.toml" if file.home.is_dir() else file.path.with_suffix(".toml"))


def set_by_user(path: Path) -> set[str]:
    return respell(_read(path)).keys() & TUNABLE


def record(path: Path, tuned: Tuned) -> None:
    """On one line, since under a [table] it would swallow the settings that a user adds at the end."""
    document, line = _read(path), tomlkit.inline_table()
    line.update(tuned.model_dump(exclude_none=True))
    document.pop(next((key for key in document if key.lower() == "tuned"), ""), None)
    text = tomlkit.dumps(document)
    newline = "\r\n" if "\r\n" in text else "\n"
    if text and not text.endswith("\n"):
        text += newline
    target = path.resolve()
    partial = target.with_name(f".{target.name}.part")  # a running server watches the file
    try:
        partial.write_bytes(f"{text}tuned = {line.as_string()}{newline}".encode())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from error


def _read(path: Path) -> tomlkit.TOMLDocument:
    return tomlkit.parse(path.read_bytes().decode("utf-8-sig") if path.exists() else "")
