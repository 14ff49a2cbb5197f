"""A model's files as ONNX's own tools need them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from modelpool.runtime.engines.onnx.graph import external_files

Source = TypeVar("Source", Path, Path | bytes)


@contextmanager
def staged(source: Source, inside: Path | None = None) -> Iterator[Source]:
    """A private copy of a model that has external weights. Any other is given as it is.

    The tools refuse weights that are links, as the hub's cache and Kubernetes volumes have them. They also map the
    weights, and a file that is overwritten while it is mapped ends the process.
    """
    if not isinstance(source, Path) or not (weights := external_files(source)):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="modelpool-", dir=inside) as folder:
        for file in (source, *weights):
            (copy := Path(folder, file.relative_to(source.parent))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        yield Path(folder, source.name)
