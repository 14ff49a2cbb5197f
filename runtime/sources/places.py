"""The names that have a meaning inside a model's folder."""

from contextlib import suppress
from pathlib import Path

CANDIDATES, WITHDRAWN = "candidates", "withdrawn"
INCOMPLETE = ".incomplete"
"""In a bucket, in a version that is still being written or moved."""
PUSHED = ".whole"
"""In a version that a server wrote, which is known to be complete and meant to be served."""
NUMBERS = ".numbers"
"""A folder with an empty file for each version number that has been given. Making the file claims the number."""
LEAVING = ".leaving-"
"""Followed by its folder's name, in a version that is no longer served, and is deleted once no handler uses it."""
SETTINGS = "model.toml"


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def highest_version(home: Path, least: int = 1) -> int:
    """Of all that the model has ever had. A model in the folder itself is version 1."""
    numbers = [least]
    for folder in (home / CANDIDATES, home, home / WITHDRAWN, home / NUMBERS):
        with suppress(OSError):
            numbers += [int(entry.name) for entry in folder.iterdir() if is_version(entry.name)]
    return max(numbers)
