"""Scores a CSV or Parquet file of any size, a part at a time, with one version of the model."""

import csv
import gc
import io
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from rich.console import Console
from rich.progress import Progress

from modelpool.runtime.errors import InvalidInputError, ModelpoolError
from modelpool.runtime.specs import TensorSpec
from modelpool.service.client import Client
from modelpool.service.codecs.tables.csv_files import CsvTable, read_rows
from modelpool.service.codecs.tables.forms import ARROW, CSV

Part: TypeAlias = tuple[bytes, int, float]
"""A body, its rows, and the share of the file that has been read."""

PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
_MOST_ROWS, _MOST_BYTES = 16_384, 4 * 2**20


def score(client: Client, name: str, file: Path, out: Path | None, query: dict[str, Any]) -> None:
    if out is not None and out.suffix.lower() not in (".csv", *PARQUET_SUFFIXES):
        raise InvalidInputError(f"{out.name}: the output's name must end in .csv or .parquet")
    meta = client.metadata(name, version=query["version"], method=query["method"])
    methods = [meta.methods[query["method"]]] if query["method"] else meta.methods.values()
    specs = (spec for method in methods for spec in method.inputs)
    wanted = {name: TensorSpec(name, spec.dtype, None) for spec in specs for name in spec.columns or [spec.name]}
    is_parquet, to_parquet = (path is not None and path.suffix.lower() in PARQUET_SUFFIXES for path in (file, out))
    headers = {
        "content-type": (ARROW if is_parquet else CSV).decode(),
        "accept": (ARROW if to_parquet else CSV).decode(),
    }
    done, query = 0, query | {"model": name, "version": meta.version}
    with ExitStack() as stack:
        bar = stack.enter_context(Progress(console=Console(stderr=True), disable=out is None))
        task, stream = bar.add_task("Scoring", total=1), stack.enter_context(_whole_or_nothing(out))
        write = stack.enter_context((_parquet_writer if to_parquet else _csv_writer)(stream))
        for body, rows, share in _parquet_parts(file) if is_parquet else _csv_parts(file, wanted):
            if not is_parquet and not query["decimal"]:  # the first part decides for the whole file
                query["decimal"] = "," if CsvTable(body, wanted, None).has_decimal_commas else "."
            try:
                write(client.request("POST", "/predict", query, body, headers).content)
            except InvalidInputError as error:
                message = re.sub(r"^row (\d+)", lambda found: f"row {done + int(found[1])}", str(error))  # noqa: B023
                message = message.replace("add decimal=, to the query", "pass --decimal ,")
                raise InvalidInputError(message.replace('name it in "keep"', "name it with --keep")) from None
            done += rows
            gc.collect(1)  # httpx's replies are cycles, whose large bodies would otherwise pile up
            bar.update(task, completed=share, description=f"{done:,} rows")


def _csv_parts(file: Path, wanted: Collection[str]) -> Iterator[Part]:
    with file.open("rb") as raw, io.TextIOWrapper(raw, "utf-8-sig", newline="") as lines:
        header, rows, delimiter = read_rows(lines, wanted)
        size, is_first = file.stat().st_size or 1, True
        while True:
            writer, count = csv.writer(text := io.StringIO(), delimiter=delimiter), 0
            writer.writerow(header)
            for count, row in enumerate(rows, 1):
                writer.writerow(row)
                if count == _MOST_ROWS or text.tell() > _MOST_BYTES:
                    break
            if not count and not is_first:
                return
            is_first = False
            yield text.getvalue().encode(), count, raw.tell() / size if raw.seekable() else 0


def _parquet_parts(file: Path) -> Iterator[Part]:
    from modelpool.service.codecs.tables.arrow_files import pq, reading, to_bytes

    with reading(file.name), pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as source:
        if not (total := source.metadata.num_rows):
            yield to_bytes(source.read()), 0, 1
        done = 0
        for batch in source.iter_batches(_MOST_ROWS, use_threads=False):
            step = max(1, batch.num_rows * _MOST_BYTES // max(batch.nbytes, 1))
            for part in (batch.slice(start, step) for start in range(0, batch.num_rows, step)):
                yield to_bytes(part), part.num_rows, (done := done + part.num_rows) / total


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
    from modelpool.service.codecs.tables.arrow_files import pa, pq

    with ExitStack() as stack:
        writers: list[Any] = []

        def write(reply: bytes) -> None:
            table = pa.ipc.open_stream(reply).read_all()
            if not writers:
                writers.append(stack.enter_context(pq.ParquetWriter(stream, table.schema)))
            writers[0].write(table)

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
