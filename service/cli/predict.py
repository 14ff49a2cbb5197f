"""`modelpool predict`."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote as percent_encode

import typer
from pydantic import TypeAdapter

from modelpool.runtime.errors import ModelpoolError
from modelpool.runtime.tracing import Trace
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
    import httpx

    query = {key: value for key, value in {"version": version, "method": method, "trace": trace}.items() if value}
    try:
        reply = httpx.post(
            f"{url.rstrip('/')}/models/{percent_encode(name)}/predict",
            params=query,
            content=file.read_bytes(),
            headers={"content-type": _MEDIA_TYPES.get(file.suffix.lower(), "application/json")},
            timeout=None,
        )
    except httpx.HTTPError as error:
        raise ModelpoolError(f"no answer from {url}: {error}") from error
    if reply.is_error:
        raise ModelpoolError(reply.json()["error"])
    if trace:
        print_trace(TypeAdapter(Trace).validate_json(httpx.get(f"{url}/traces/{reply.json()['trace_id']}").content))
    else:
        print(reply.text)
