"""Scores a file of rows of any size, a part at a time, with one version of the model."""

import gc
import re
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import httpx
from rich.console import Console
from rich.progress import Progress

from modelpool.runtime.core.errors import InvalidInputError, ModelpoolError
from modelpool.runtime.core.specs import TensorSpec
from modelpool.service.cli.table_files import PARQUET_SUFFIXES, Part, parts_of
from modelpool.service.client import Client
from modelpool.service.formats.tables.forms import ARROW, CSV


def score(client: Client, file: Path, out: Path | None, query: dict[str, Any]) -> None:
    if out is not None and out.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise InvalidInputError(f"{out.name}: the output's name must end in .csv or .parquet")
    to_parquet = out is not None and out.suffix.lower() in PARQUET_SUFFIXES
    with Progress(console=Console(stderr=True), disable=out is None) as bar, _atomic_output(out) as stream:
        replies = _with_progress(bar, send_parts(client, file, query, ARROW if to_parquet else CSV))
        (_write_parquet if to_parquet else _write_csv)(stream, replies)


def _with_progress(bar: Progress, parts: Iterator[tuple[Part, httpx.Response]]) -> Iterator[bytes]:
    task, done = bar.add_task("Scoring", total=1), 0
    for part, reply in parts:
        yield reply.content
        gc.collect(1)  # httpx's replies are cycles, whose large bodies would otherwise pile up
        bar.update(task, completed=part.share, description=f"{(done := done + part.rows):,} rows")


def send_parts(
    client: Client, file: Path, query: dict[str, Any], accept: bytes
) -> Iterator[tuple[Part, httpx.Response]]:
    meta = client.metadata(query["model"], version=query["version"], method=query["method"])
    methods = [meta.methods[query["method"]]] if query["method"] else meta.methods.values()
    specs = {
        name: TensorSpec(name, spec.dtype, None, unused=spec.unused)
        for method in methods
        for spec in method.inputs
        for name in spec.columns or [spec.name]
    }
    done = 0
    try:
        for part in parts_of(file, specs, query["decimal"]):
            headers = {"content-type": part.media_type.decode(), "accept": accept.decode()}
            own = query | {"version": meta.version, "decimal": part.decimal}
            try:
                reply = client.request("POST", "/predict", own, part.body, headers)
            except InvalidInputError as error:
                raise InvalidInputError(_renumbered(str(error), done)) from None
            done += part.rows
            yield part, reply
    except InvalidInputError as error:
        raise InvalidInputError(_with_flags(str(error))) from None


def _renumbered(message: str, rows_before: int) -> str:
    """Makes a row number in an error count from the start of the file, not of the part."""
    return re.sub(r"^(row|instance) (\d+)", lambda found: f"{found[1]} {rows_before + int(found[2])}", message)


def _with_flags(message: str) -> str:
    message = re.sub(
        r"add (decimal=.(?: or decimal=.)?) to the query$",
        lambda found: "pass " + found[1].replace("decimal=", "--decimal="),
        message,
    )
    return message.replace('name it in "keep"', "name it with --keep")


def _write_csv(stream: IO[bytes], replies: Iterator[bytes]) -> None:
    """Each reply has the header, and only the first one's is written."""
    for index, reply in enumerate(replies):
        stream.write(reply.partition(b"\r\n")[2] if index else reply)


def _write_parquet(stream: IO[bytes], replies: Iterator[bytes]) -> None:
    from modelpool.service.formats.tables.arrow_files import pa, pq

    tables = (pa.ipc.open_stream(reply).read_all() for reply in replies)
    with pq.ParquetWriter(stream, (first := next(tables)).schema) as writer:
        for table in chain([first], tables):
            try:
                writer.write(table.cast(first.schema))
            except pa.ArrowException as error:  # rows of JSON, whose kept columns have no declared type
                raise InvalidInputError(f"a column changes its type within the file; write a .csv: {error}") from error


@contextmanager
def _atomic_output(out: Path | None) -> Iterator[IO[bytes]]:
    if out is None:
        yield sys.stdout.buffer
        return
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with partial.open("wb") as stream:
            yield stream
        partial.replace(out)
    except OSError as error:
        raise ModelpoolError(f"{out}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
