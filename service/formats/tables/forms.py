"""Opens and writes a table in each format: CSV, Parquet, Arrow, and JSON records or `dataframe_split`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.rows import spread
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.formats.json_reader import MAX_FIELDS, JsonDocument, plain
from modelpool.service.formats.tables.cells import Cells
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
    rows = document.items(node, what)
    records = [*map(plain, rows)]
    for at, (row, record) in enumerate(zip(rows, records, strict=True)):
        if type(record) is not dict or not len(row) == len(record) <= MAX_FIELDS:
            document.fields(row, f"instance {at}")  # which says what is wrong with it
    if any(record.keys() != records[0].keys() for record in records):
        given = (method.table_columns.get(name) for name in {name for record in records for name in record})
        gaps = {spec.name: spec.if_absent for spec in given if spec and spec.optional and spec.nullable}
        records = [gaps | record for record in records]
    return Cells.from_records(records)


def open_split(document: JsonDocument, node: Any) -> tuple[list[str] | None, list[Any]]:
    """The names and the rows. pandas numbers the columns of a table that has no names, and then there are none."""
    fields = document.fields(node, '"dataframe_split"', frozenset({"columns", "data", "index"}))
    names, rows = plain(fields.get("columns")), plain(fields.get("data"))
    if type(rows) is not list or not (names is None or type(names) is list):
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
