"""Reads a user's sample texts or images for tuning."""

from pathlib import Path
from typing import TypeVar

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.tasks.task import Task

MOST_SAMPLES = 256
Item = TypeVar("Item")
_TEXTS = ("query", "question", "text", "text_pair", "context")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp")


def read_samples(path: Path, task: Task) -> list[Values]:
    """A folder's images, or a file's lines, in which a tab separates the two texts of a pair."""
    names = [name for name in task.method.inputs_by_name if name in _TEXTS]
    if "audio" in task.method.inputs_by_name:
        raise LoadError(f"the samples for {task.name} must be the graph's own inputs, in an .npz")
    takes_images = "image" in task.method.inputs_by_name and (path.is_dir() or not names)
    if path.is_dir() != takes_images:
        wanted = "a folder of images" if takes_images else "a file with a text on each line"
        raise LoadError(f"the samples for {task.name} must be {wanted}")
    try:
        rows = _images(path) if takes_images else _texts(path, names)
    except UnicodeDecodeError as error:
        raise LoadError(f"{path.name}: not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise LoadError(f"{path.name}: {error.strerror}") from error
    requests: list[Values] = []
    for place, row in rows.items():
        try:
            requests += task.front(conform_all(task.method, row), {}).runs[:1]
        except (InvalidInputError, TooLargeError) as error:
            raise LoadError(f"{path.name}, {place}: {error}") from error
    if not requests:
        raise LoadError(f"{path.name} holds no samples")
    return requests


def _images(folder: Path) -> dict[str, Values]:
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in _IMAGES and file.name[0] != ".")
    return {file.name: {"image": file.read_bytes()} for file in _evenly_spaced(files)}


def _texts(file: Path, names: list[str]) -> dict[str, Values]:
    lines = [pair for pair in enumerate(file.read_text("utf-8-sig").split("\n"), 1) if pair[1].strip()]
    parts = {number: line.split("\t", len(names) - 1) for number, line in _evenly_spaced(lines)}
    return {f"line {number}": dict(zip(names, texts, strict=False)) for number, texts in parts.items()}


def _evenly_spaced(items: list[Item]) -> list[Item]:
    return items[:: -(-len(items) // MOST_SAMPLES) or 1]
