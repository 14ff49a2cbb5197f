"""`modelpool predict`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.service.cli.operators import print_trace
from modelpool.service.cli.releases import DEFAULT_URL, Name, Url

_MEDIA_TYPES = {".npy": "application/x-npy", ".npz": "application/x-npz", ".jpg": "image/jpeg"}
_MEDIA_TYPES |= {f".{kind}": f"image/{kind}" for kind in ("jpeg", "png", "webp")}
_MEDIA_TYPES |= {f".{kind}": "audio/*" for kind in ("wav", "flac", "mp3", "ogg", "opus", "webm", "m4a")}
_PART_TIMEOUT = 600


def predict(
    name: Name,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A JSON body, a .npy, a .npz, a table or rows of JSON, an image, audio, a .txt or a payload log.",
        ),
    ],
    url: Url = DEFAULT_URL,
    api_key: Annotated[str | None, typer.Option(envvar="MODELPOOL_API_KEY", help="The server's key.")] = None,
    version: Annotated[str | None, typer.Option(help="The model's version.")] = None,
    method: Annotated[str | None, typer.Option(help="The model's method.")] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Print the costliest operators, not the answer.")] = False,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="For a table: a .csv or .parquet to write.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="For a table: a column to copy to the output. Repeatable.")
    ] = None,
    decimal: Annotated[str | None, typer.Option(help="For a table: the decimal mark, a point or a comma.")] = None,
) -> None:
    """Send a file to a running server, and print the answer: as CSV for a table, and otherwise as JSON."""
    from modelpool.service.cli.replay import is_payload_log, replay
    from modelpool.service.cli.scoring import score, send_parts
    from modelpool.service.cli.table_files import is_table
    from modelpool.service.client import Client

    is_log = is_payload_log(file)
    has_rows = not is_log and is_table(file)
    if ((keep or decimal) and not has_rows) or (out and (trace or not has_rows)):
        raise InvalidInputError("--out, --keep and --decimal are for a table, and --out is not for --trace")
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f'--decimal must be "." or ",", got {quote(decimal)}')
    query: dict[str, Any] = {"model": name, "version": version, "method": method, "trace": trace or None}
    query |= {"keep": keep, "decimal": decimal}
    is_in_parts = is_log or has_rows
    with Client(url, api_key=api_key, timeout=_PART_TIMEOUT if is_in_parts else None, retry=is_in_parts) as client:
        if is_log:
            replay(client, name, file, version)
        elif has_rows and not trace:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that no half-written file is left
            score(client, file, out, query)
        elif has_rows:
            _, reply = next(send_parts(client, file, query, b"application/json"))
            print_trace(client.trace(reply.headers["x-trace-id"]))
        else:
            media_type, body = _body(file)
            reply = client.request("POST", "/predict", query, body, {"content-type": media_type})
            if trace:
                print_trace(client.trace(reply.headers["x-trace-id"]))
            else:
                print(reply.text)


def _body(file: Path) -> tuple[str, bytes]:
    import numpy as np

    from modelpool.service.client.bodies import encode

    if (suffix := file.suffix.lower()) != ".txt":
        return _MEDIA_TYPES.get(suffix, "application/json"), file.read_bytes()
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{file.name} is not UTF-8 text; save it as UTF-8") from error
    texts = [line for line in text.split("\n") if line.strip()]
    return encode(texts or np.array([], str))  # an empty list wouldn't say that it is for the method that takes text
