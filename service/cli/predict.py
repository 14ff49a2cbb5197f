"""`modelpool predict`."""

import json
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from modelpool.runtime.errors import InvalidInputError
from modelpool.service.cli.operators import print_trace

_MEDIA_TYPES = {".npy": "application/x-npy", ".npz": "application/x-npz", ".jpg": "image/jpeg"}
_MEDIA_TYPES |= {f".{kind}": f"image/{kind}" for kind in ("jpeg", "png", "webp")}
_MEDIA_TYPES |= {".csv": "text/csv", ".tsv": "text/csv"}
_MEDIA_TYPES |= dict.fromkeys((".parquet", ".pq"), "application/vnd.apache.parquet")
_LONGEST_PART = 600


def predict(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The served model.")],
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A JSON body, a .npy, a .npz, a table, an image, a .txt or a payload log.",
        ),
    ],
    url: Annotated[str, typer.Option(envvar="MODELPOOL_URL", help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="MODELPOOL_API_KEY", help="The server's key.")] = None,
    version: Annotated[str | None, typer.Option(help="The model's version.")] = None,
    method: Annotated[str | None, typer.Option(help="The model's method.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Print the costliest operators, not the answer.")] = False,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="For a table: a .csv or .parquet to write.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="For a table: a column to copy to the output. Repeatable.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="For a CSV file: its decimal mark, if that is a comma.")] = None,
) -> None:
    """Send a file to a running server, and print the answer: as CSV for a table, and otherwise as JSON."""
    from modelpool.service.cli.replay import replay
    from modelpool.service.cli.scoring import TABLE_SUFFIXES, score
    from modelpool.service.client import Client

    if file.suffix.lower() in TABLE_SUFFIXES and not trace:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that no half-written file is left
        with Client(url, api_key=api_key, timeout=_LONGEST_PART) as client:
            score(client, name, file, out, {"version": version, "method": method, "keep": keep, "decimal": decimal})
        return
    if file.suffix.lower() == ".jsonl":
        with Client(url, api_key=api_key, timeout=_LONGEST_PART) as client:
            replay(client, name, file, version)
        return
    if out or keep or decimal:
        raise InvalidInputError("--out, --keep and --decimal are for a CSV or Parquet file, without --trace")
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
