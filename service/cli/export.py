"""`modelpool export`."""

import logging
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from modelpool.runtime.core.errors import LoadError
from modelpool.service.formats.terminal import printable


def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder with safetensors, or hf://ORG/REPO.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write. It must be new, or empty.")],
) -> None:
    """Write a folder with a graph, which serves with no torch."""
    from modelpool.runtime.library.export import check_before_export
    from modelpool.runtime.library.export import export as export_into
    from modelpool.runtime.sources.source import safetensors_folder

    logging.basicConfig(format="%(message)s")
    logging.getLogger("modelpool").setLevel(logging.INFO)
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise LoadError(f"{out} is already there; name a new folder")
        folder = safetensors_folder(source, check_before_export)
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        # Hidden until it is whole, since a server may be watching its parent.
        with tempfile.TemporaryDirectory(prefix=".", dir=out.absolute().parent) as hidden:
            (whole := Path(hidden, "export")).mkdir()
            export_into(folder, whole)
            whole.replace(out.absolute())
    except OSError as error:
        raise LoadError(f"{out}: {error.strerror}") from error
    print(printable(f"Wrote {out}. Serve it with: modelpool serve {out}"))
