"""A model's files as ONNX's own tools need them."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelpool.runtime.engines.onnx.graph import external_files


@contextmanager
def staged(source: Path | bytes, inside: Path | None = None) -> Iterator[Any]:
    """A private copy of a model that has external weights. Any other is given as it is.

    The tools refuse weights that are links, as the hub's cache and Kubernetes volumes have them. They also map the
    weights, and a file that is overwritten while it is mapped ends the process.
    """
    if isinstance(source, bytes) or not external_files(source):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="modelpool-", dir=inside) as folder:
        for file in (source, *external_files(source)):
            (copy := Path(folder, file.relative_to(source.parent))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        yield Path(folder, source.name)
