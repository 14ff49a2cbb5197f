"""The `modelpool` command. Each subcommand imports what it needs only when it runs."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.service.cli import export, inspect, key, pack, predict, releases, serve, train, tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (serve.serve, inspect.inspect, predict.predict, export.export, tune.tune, train.train, key.key):
    app.command()(command)
app.command(rich_help_panel="Deploying")(pack.install)
app.command(rich_help_panel="Deploying")(pack.pack)
for name in ("push", "shadow", "canary", "status", "promote", "rollback", "discard"):
    app.command(rich_help_panel="Releases")(getattr(releases, name))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"modelpool {version('modelpool')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn a model file into an HTTP service."""


def main() -> None:
    try:
        app(prog_name="modelpool")
    except ModelpoolError as error:
        sys.exit(f"modelpool: {error!s}")
