"""`modelpool predict`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from modelpool.runtime.errors import InvalidInputError
from modelpool.service.cli.operators import print_trace

_MEDIA_TYPES = {".npy": "application/x-npy", ".npz": "application/x-npz", ".jpg": "image/jpeg"}
_MEDIA_TYPES |= {f".{kind}": f"image/{kind}" for kind in ("jpeg", "png", "webp")}


def predict(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The served model.")],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A JSON body, a .npy, a .npz, an image, or a .txt with a text on each line.",
        ),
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
        reply = client.request("POST", "/predict", query, _body(file), headers)
        if trace:
            print_trace(client.trace(reply.headers["x-trace-id"]))
        else:
            print(reply.text)


def _body(file: Path) -> bytes:
    if file.suffix.lower() != ".txt":
        return file.read_bytes()
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{file.name} is not UTF-8 text; save it as UTF-8") from error
    with suppress(ValueError):
        if isinstance(body := json.loads(text), dict) and body.keys() & {"inputs", "instances"}:
            return text.encode()
    return json.dumps({"inputs": text.removesuffix("\n").split("\n")}).encode()
