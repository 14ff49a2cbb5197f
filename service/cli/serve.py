"""`modelpool serve`."""

from typing import Annotated, Any

import typer

from modelpool.service.cli.flags import given, with_flags
from modelpool.service.settings import Settings, read_settings

_SOURCES = typer.Argument(
    metavar="SOURCE",
    help="A model file, a folder or hf://ORG/REPO, each with an optional NAME=. Default: the demo model.",
)


@with_flags(Settings)
def serve(sources: Annotated[list[str] | None, _SOURCES] = None, **flags: Any) -> None:
    """Serve models over HTTP. Each flag is also a variable: --max-body is MODELPOOL_MAX_BODY."""
    settings = read_settings(**given(flags))
    from modelpool.service.server import run

    run.serve(sources or [], settings)
