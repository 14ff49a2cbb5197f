"""The names that have a meaning inside a model's folder."""

from contextlib import suppress
from pathlib import Path

CANDIDATES, WITHDRAWN = "candidates", "withdrawn"
INCOMPLETE = ".incomplete"
"""In a bucket, in a version that is still being written or moved."""
PUSHED = ".whole"
"""In a version that a server wrote, which is known to be complete and meant to be served."""


def is_version(name: str) -> bool:
    return name.isascii() and name.isdecimal()


def highest_version(home: Path, least: int = 1) -> int:
    """A withdrawn version's number is never used again. A model in the folder itself is version 1."""
    numbers = [least]
    for folder in (home / CANDIDATES, home, home / WITHDRAWN):
        with suppress(OSError):
            numbers += [int(entry.name) for entry in folder.iterdir() if is_version(entry.name)]
    return max(numbers)
