"""Scores a file of rows of any size, a part at a time, with one version of the model."""

import gc
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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
    done, to_parquet = 0, out is not None and out.suffix.lower() in PARQUET_SUFFIXES
    with ExitStack() as stack:
        bar = stack.enter_context(Progress(console=Console(stderr=True), disable=out is None))
        task, stream = bar.add_task("Scoring", total=1), stack.enter_context(_whole_or_nothing(out))
        write = stack.enter_context((_parquet_writer if to_parquet else _csv_writer)(stream))
        for part, reply in send_parts(client, file, query, ARROW if to_parquet else CSV):
            write(reply.content)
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
    """The server counts rows from the start of the part."""
    return re.sub(r"^(row|instance) (\d+)", lambda found: f"{found[1]} {rows_before + int(found[2])}", message)


def _with_flags(message: str) -> str:
    message = re.sub(
        r"add (decimal=.(?: or decimal=.)?) to the query$",
        lambda found: "pass " + found[1].replace("decimal=", "--decimal="),
        message,
    )
    return message.replace('name it in "keep"', "name it with --keep")


@contextmanager
def _csv_writer(stream: IO[bytes]) -> Iterator[Callable[[bytes], object]]:
    header = b""

    def write(reply: bytes) -> None:
        nonlocal header
        stream.write(reply[len(header) :])
        header = header or reply[: reply.index(b"\r\n") + 2]

    yield write


@contextmanager
def _parquet_writer(stream: IO[bytes]) -> Iterator[Callable[[bytes], object]]:
    from modelpool.service.formats.tables.arrow_files import pa, pq

    with ExitStack() as stack:
        writers: list[Any] = []

        def write(reply: bytes) -> None:
            table = pa.ipc.open_stream(reply).read_all()
            if not writers:
                writers.append(stack.enter_context(pq.ParquetWriter(stream, table.schema)))
            try:
                writers[0].write(table.cast(writers[0].schema))
            except pa.ArrowException as error:  # rows of JSON, whose kept columns have no declared type
                raise InvalidInputError(f"a column changes its type within the file; write a .csv: {error}") from error

        yield write


@contextmanager
def _whole_or_nothing(out: Path | None) -> Iterator[IO[bytes]]:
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
