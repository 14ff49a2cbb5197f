"""The names that have a meaning inside a model's folder."""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path

HANDLER, PIPELINE, SETTINGS, EXAMPLE = "handler.py", "pipeline.toml", "model.toml", "example.npz"
REQUIREMENTS = "requirements.txt"
QUANTISED = ".int8"
"""In place of a graph's suffix, names its calibrated form."""
QUANTISABLE = (".onnx", ".safetensors")
CANDIDATES, WITHDRAWN = "candidates", "withdrawn"
INCOMPLETE = ".incomplete"
"""In a bucket, marks a version that is still being written or moved."""
PUSHED = ".whole"
"""Marks a version that a server wrote, which is known to be complete and meant to be served."""
NUMBERS = ".numbers"
"""A folder with an empty file for each version number that has been given. Making the file claims the number."""
VERSION_NAME = re.compile(r"(?:v|version)?[-_ ]?(?P<number>\d+)(?P<minor>(?:[._-]\d+)*)", re.IGNORECASE | re.ASCII)
"""Also matches `v2`, which can be served, and `0.1`, which can't."""


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def highest_version(home: Path, least: int = 1) -> int:
    """Of all that the model has ever had. A model in the folder itself is version 1."""
    folders = home / CANDIDATES, home, home / WITHDRAWN, home / NUMBERS
    names = [entry.name for folder in folders for entry in entries_in(folder)]
    return max([least, *(int(one["number"]) for one in map(VERSION_NAME.fullmatch, names) if one and not one["minor"])])


def normal_name(name: str) -> str:
    """macOS writes an accented file name in another form than people type it."""
    return unicodedata.normalize("NFC", name)


def fold(name: str) -> str:
    return normal_name(name).casefold()


def entries_in(folder: Path) -> list[Path]:
    """Empty if the folder can't be read. Hidden entries are partial copies, or a Kubernetes volume's bookkeeping."""
    with suppress(OSError):
        return sorted(one for one in folder.iterdir() if not one.name.startswith(".") and one.name.isprintable())
    return []
