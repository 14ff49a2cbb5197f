"""`modelpool predict`."""

from pathlib import Path
from typing import Annotated

import typer

from modelpool.service.cli.operators import print_trace

_MEDIA_TYPES = {".npy": "application/x-npy", ".npz": "application/x-npz"}


def predict(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The served model.")],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="A JSON body, a .npy or a .npz.")
    ],
    url: Annotated[str, typer.Option(envvar="MODELPOOL_URL", help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="MODELPOOL_API_KEY", help="The server's key.")] = None,
    version: Annotated[str | None, typer.Option(help="The model's version.")] = None,
    method: Annotated[str | None, typer.Option(help="The model's method.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Print the costliest operators, not the answer.")] = False,
) -> None:
    """Send a file to a running server, and print the answer as JSON."""
    from modelpool.service.client import Client

    query = {"model": name, "version": version, "method": method, "trace": trace or None}
    headers = {"content-type": _MEDIA_TYPES.get(file.suffix.lower(), "application/json")}
    with Client(url, api_key=api_key, timeout=None, retry=False) as client:
        reply = client.request("POST", "/predict", query, file.read_bytes(), headers)
        if trace:
            print_trace(client.trace(reply.headers["x-trace-id"]))
        else:
            print(reply.text)
