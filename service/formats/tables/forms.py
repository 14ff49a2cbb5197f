"""Opens and writes a table in each format: CSV, Parquet, Arrow, and JSON records or `dataframe_split`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.rows import spread
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.formats.json_reader import ARRAYS, JsonDocument, plain
from modelpool.service.formats.tables.cells import Cells, Columns, in_parts
from modelpool.service.formats.tables.columns import Table
from modelpool.service.formats.tables.csv_files import CsvTable, write_csv

CSV, PARQUET, ARROW = b"text/csv", b"application/vnd.apache.parquet", b"application/vnd.apache.arrow.stream"
FILE_TYPES = (CSV, PARQUET, ARROW)


def file_type_in(header: bytes) -> bytes | None:
    return next((kind for kind in FILE_TYPES if kind in header), None)


def open_file(kind: bytes, body: bytes, method: MethodSpec, decimal: str | None, header_is_optional: bool) -> Table:
    if kind == CSV:
        return CsvTable(body, specs, decimal, header_is_optional) if (specs := method.table_columns) else Cells([], [])
    from modelpool.service.formats.tables.arrow_files import ArrowTable

    return ArrowTable(body, kind == PARQUET)


def open_records(document: JsonDocument, node: Any, what: str, method: MethodSpec) -> Cells:
    """A list of JSON objects as a table. A record may leave out an optional column."""
    rows = document.each(node, what)
    first = document.fields(next(iter(node)), "instance 0")
    with suppress(KeyError, TypeError, ValueError):  # all records have the same fields, as a rule
        columns, values_of = (
            Columns(len(first)),
            itemgetter(*first, next(iter(first), None)),
        )  # one name alone would give no tuple
        for part in in_parts(rows, len(first)):
            if {*map(len, part)} != {len(first)}:
                raise ValueError
            columns.add(map(values_of, map(plain, part)))
        return Cells([*first], columns)
    return _with_gaps(document, node, method)


def _with_gaps(document: JsonDocument, node: Any, method: MethodSpec) -> Cells:
    given: set[str] = set()
    for at, row in enumerate(node):
        given.update(document.fields(row, f"instance {at}"))
    specs = map(method.table_columns.get, given)
    gaps = {spec.name: spec.if_absent for spec in specs if spec and spec.optional and spec.nullable}
    names = [*(first := gaps | plain(next(iter(node))))]

    def rows() -> Iterator[list[Any]]:
        for at, row in enumerate(node):
            if (record := gaps | plain(row)).keys() != first.keys():
                raise InvalidInputError(f"instance {at} has {quote([*record])}, but the first has {quote(names)}")
            yield [*map(record.__getitem__, names)]

    return Cells.from_rows(names, rows())


def open_split(document: JsonDocument, node: Any) -> tuple[list[str] | None, Any]:
    """The names and the rows. pandas numbers the columns of a table that has no names, and then there are none."""
    fields = document.fields(node, '"dataframe_split"', frozenset({"columns", "data", "index"}))
    names, rows = plain(fields.get("columns")), fields.get("data")
    if not isinstance(rows, ARRAYS) or not (names is None or type(names) is list):
        raise InvalidInputError('"dataframe_split" needs "columns" and "data", each a list')
    return None if names is None or names == [*range(len(names))] else [*map(str, names)], rows


def flat_columns(method: MethodSpec, outputs: Values, kept: Mapping[str, Any]) -> dict[str, Any]:
    columns = dict(kept)
    for name, value in outputs.items():
        columns |= spread(name, (spec := method.output(name)).as_tensor(value), spec.classes, columns)
    if len({len(column) for column in columns.values()}) > 1:
        raise InvalidInputError("the outputs have different numbers of rows, which a table can't hold; ask for JSON")
    return columns


def write_file(kind: bytes, columns: dict[str, Any], has_header: bool) -> bytes:
    if kind == CSV:
        return write_csv(columns, has_header)
    from modelpool.service.formats.tables.arrow_files import write_arrow

    return write_arrow(columns, kind == PARQUET)


def as_array(kept: Any) -> Any:
    return kept if isinstance(kept, np.ndarray) else np.fromiter(kept.to_pylist(), object)
