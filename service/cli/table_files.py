"""Splits a user's file of rows into request bodies of a bounded size."""

import csv
import gzip
import io
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, TypeVar, cast

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import TensorSpec
from modelpool.service.formats.json_reader import JsonDocument, plain
from modelpool.service.formats.tables.csv_files import read_rows
from modelpool.service.formats.tables.forms import ARROW, CSV
from modelpool.service.formats.tables.numbers import find_decimal, number_columns

PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_MOST_ROWS, _MOST_BYTES = 16_384, 4 * 2**20
_Row = TypeVar("_Row")


class Part(NamedTuple):
    media_type: bytes
    body: bytes
    rows: int
    share: float
    """How much of the file has been read."""
    decimal: str | None = None


def _suffix_of(file: Path) -> str:
    """The file's suffix in lower case, ignoring a final `.gz`."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def is_table(file: Path) -> bool:
    if (suffix := _suffix_of(file)) == ".json" and file.is_file():  # a pipe can be read only once
        with _opened(file) as (stream, _):
            return stream.read(4096).decode("utf-8-sig", "replace").lstrip().startswith("[")
    return suffix in (".csv", ".tsv", ".xlsx", *PARQUET_SUFFIXES, *_JSON_LINES)


def parts_of(file: Path, specs: Mapping[str, TensorSpec], decimal: str | None) -> Iterator[Part]:
    """There is always at least one part, so that the output of an empty file has a header."""
    suffix = _suffix_of(file)
    with _opened(file) as (stream, share):
        if suffix in PARQUET_SUFFIXES:
            yield from _parquet_parts(stream, file.name)
        elif suffix == ".xlsx":
            yield from _workbook_parts(stream, specs, decimal)
        elif suffix in _JSON_LINES:
            yield from _json_parts(_json_lines(stream), share)
        elif suffix == ".json":
            yield from _json_parts(_json_list(stream), share)
        else:
            yield from _csv_parts(stream, specs, decimal, share)


@contextmanager
def _opened(file: Path) -> Iterator[tuple[IO[bytes], Callable[[], float]]]:
    """A stream that can be read twice, and a function for the share of it that has been read."""
    with ExitStack() as stack:
        raw: IO[bytes] = stack.enter_context(file.open("rb"))
        if not raw.seekable():
            pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, raw)
        size = raw.seek(0, io.SEEK_END) or 1
        raw.seek(0)
        stream = cast("IO[bytes]", gzip.GzipFile(fileobj=raw, mode="rb")) if file.suffix.lower() == ".gz" else raw
        try:
            yield stream, lambda: raw.tell() / size
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidInputError(f"{file.name} is not a whole gzip file: {error}") from error


def _batched(rows: Iterable[_Row], size_of: Callable[[_Row], int]) -> Iterator[list[_Row]]:
    batch: list[_Row] = []
    size = 0
    for row in rows:
        if len(batch) == _MOST_ROWS or size > _MOST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += size_of(row)
    yield batch


def _size_of_cells(row: list[str]) -> int:
    return len(",".join(row))


def _as_csv(rows: Iterable[list[str]], delimiter: str = ",") -> bytes:
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def _csv_parts(
    stream: IO[bytes], specs: Mapping[str, TensorSpec], decimal: str | None, share: Callable[[], float]
) -> Iterator[Part]:
    with io.TextIOWrapper(stream, "utf-8-sig", newline="") as lines:
        if not decimal:  # any row may show the mark, or cast doubt on it, so all are read before one is sent
            file = read_rows(lines, specs)
            numbers = number_columns(file.header, specs)
            decimal = find_decimal(_batched(file.rows, _size_of_cells), numbers, file.default_decimal)
            lines.seek(0)
        file = read_rows(lines, specs)
        for rows in _batched(file.rows, _size_of_cells):
            yield Part(CSV, _as_csv([file.header, *rows], file.delimiter), len(rows), share(), decimal)


def _workbook_parts(stream: IO[bytes], specs: Mapping[str, TensorSpec], decimal: str | None) -> Iterator[Part]:
    from modelpool.service.cli.workbooks import read_workbook

    header, rows, decimal = read_workbook(stream, specs, decimal)
    done = 0
    for batch in _batched(rows, _size_of_cells):
        done += len(batch)
        yield Part(CSV, _as_csv([header, *batch]), len(batch), done / (len(rows) or 1), decimal)


def _json_lines(stream: IO[bytes]) -> Iterator[bytes]:
    for number, line in enumerate(stream, 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                json.loads(text)
                yield text.encode()
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"line {number} is not one JSON value in UTF-8: {error}") from error


def _json_list(stream: IO[bytes]) -> Iterator[bytes]:
    document = JsonDocument(stream.read())
    for at, row in enumerate(document.items(document.root, "the file")):
        if isinstance(value := plain(row), dict):
            document.fields(row, f"instance {at}")  # which refuses a name that is given twice
        yield json.dumps(value).encode()


def _json_parts(rows: Iterable[bytes], share: Callable[[], float]) -> Iterator[Part]:
    for batch in _batched(rows, len):
        yield Part(b"application/json", b'{"instances": [%b]}' % b",".join(batch), len(batch), share())


def _parquet_parts(stream: IO[bytes], name: str) -> Iterator[Part]:
    from modelpool.service.formats.tables.arrow_files import pq, reading, to_bytes

    with reading(name), pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20) as source:
        if not (total := source.metadata.num_rows):
            yield Part(ARROW, to_bytes(source.read()), 0, 1)
        done = 0
        for batch in source.iter_batches(_MOST_ROWS, use_threads=False):
            step = max(1, batch.num_rows * _MOST_BYTES // max(batch.nbytes, 1))
            for part in (batch.slice(start, step) for start in range(0, batch.num_rows, step)):
                yield Part(ARROW, to_bytes(part), part.num_rows, (done := done + part.num_rows) / total)
