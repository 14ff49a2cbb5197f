"""Reads and writes CSV. A file that could be read in two ways is refused."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.service.formats.tables.cells import Cells, Columns, column_of, in_parts
from modelpool.service.formats.tables.columns import cell_error
from modelpool.service.formats.tables.headers import HEADER_SEARCH_LINES, delimiter_if_headerless, find_header
from modelpool.service.formats.tables.numbers import find_decimal, fits_number_column, number_columns, read_cell

_A_FORMULA = re.compile(r"(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)\s*[-=+@]|[\t\r]")


class CsvRows(NamedTuple):
    header: list[str]
    rows: Iterator[list[str]]
    delimiter: str
    has_header: bool = True

    @property
    def default_decimal(self) -> str | None:
        """The decimal mark is a point if commas separate the cells. A file of one column doesn't show that."""
        return "." if self.delimiter == "," and (len(self.header) > 1 or not self.has_header) else None


def read_rows(lines: Iterable[str], specs: Mapping[str, TensorSpec], header_is_optional: bool = False) -> CsvRows:
    lines = _decoded(lines)
    start = [*islice(lines, HEADER_SEARCH_LINES)]
    if header_is_optional and (delimiter := delimiter_if_headerless(start, specs)):
        reader = csv.reader(chain(start, lines), delimiter=delimiter, strict=True)
        return CsvRows([*specs], checked_rows(reader, len(specs)), delimiter, has_header=False)
    number, delimiter, header = find_header(start, specs, takes_any_name=[*specs] == ["X"] and specs["X"].nullable)
    # "a, b" has a space after each delimiter, unless the model was trained with the spaces in.
    is_spaced = len(header) > 1 and all(name[:1] == " " and name not in specs for name in header[1:])
    reader = csv.reader(chain(start[number:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    return CsvRows(next(rows := checked_rows(reader, len(header), -1)), rows, delimiter)


def _decoded(lines: Iterable[str]) -> Iterator[str]:
    try:
        yield from lines
    except UnicodeDecodeError:
        raise InvalidInputError('the CSV is not UTF-8 text; save it as "CSV UTF-8"') from None


def checked_rows(reader: Iterator[list[str]], width: int, count: int = 0) -> Iterator[list[str]]:
    """Skips blank lines, and raises for a row of the wrong width. `count` is the first row's number."""
    after_empty_cells = False
    try:
        for row in reader:
            if not row or (len(row) == 1 < width and not row[0].strip()):
                continue
            if width > 1 and not any(row):
                after_empty_cells = True  # which spreadsheets leave at the end
                continue
            if after_empty_cells:
                raise InvalidInputError(
                    f"row {count} has only empty cells, so it may be blank or all missing; remove it"
                )
            if len(row) != width:
                raise InvalidInputError(
                    f"row {count} has {len(row)} cells, but the table has {width} columns; "
                    "a cell that holds the delimiter, such as a decimal comma or a thousands separator, needs quotes"
                )
            count += 1
            yield row
    except csv.Error as error:
        raise InvalidInputError(f"row {max(count, 0)} is not valid CSV: {error}") from None


class CsvTable(Cells):
    def __init__(
        self, body: bytes, specs: Mapping[str, TensorSpec], decimal: str | None, header_is_optional: bool
    ) -> None:
        file = read_rows(io.TextIOWrapper(io.BytesIO(body), "utf-8-sig", newline=""), specs, header_is_optional)
        self.has_header, columns = file.has_header, Columns(len(file.header))
        super().__init__(file.header, columns)

        def parts() -> Iterator[list[list[str]]]:
            for part in in_parts(file.rows, len(file.header)):
                columns.add(part)
                yield part

        numbers = {} if decimal else number_columns(file.header, specs)
        self._decimal = find_decimal(parts(), numbers, decimal or file.default_decimal)

    def read(self, position: int, spec: TensorSpec) -> Array:
        cells = self.columns[position]
        if spec.numpy_dtype.hasobject:
            if spec.empty_cell == "either" and "" in cells:
                problem = (
                    'an empty cell may be a missing value or the category ""; send JSON or Parquet, which have both'
                )
                raise cell_error(cells.index(""), spec, problem)
            if spec.untyped and all(
                map(fits_number_column, cells)
            ):  # if they are numbers, the engine reads only plain ones
                marks = re.compile(r"[^\w.+/#<>-]" if self._decimal == "." else r"[^\w+/#<>-]")
                if marked := next((cell for cell in cells if marks.search(cell.strip())), None):
                    line = f'column_types = {{ {quote(spec.name)} = "float64" }}'
                    problem = f"{quote(marked)} may be text or a number; say which in the settings file, as in {line}"
                    raise cell_error(cells.index(marked), spec, problem)
            has_gaps = spec.nullable and spec.empty_cell == "missing"
            return column_of([cell or None for cell in cells] if has_gaps else cells, spec)
        if spec.dtype == "float64" and self._decimal == "." and not re.search("[_nN]", "".join(cells)):
            with suppress(ValueError):
                if not np.isinf(numbers := np.array([float(cell or "nan") for cell in cells], np.float64)).any():
                    return numbers
        return column_of([read_cell(row, spec, cell.strip(), self._decimal) for row, cell in enumerate(cells)], spec)


def write_csv(columns: Mapping[str, Any], has_header: bool) -> bytes:
    writer = csv.writer(stream := io.StringIO(), lineterminator="\r\n")
    if has_header:
        writer.writerow(map(_escape_formula, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return stream.getvalue().encode()


def _cells(column: Any) -> Iterable[Any]:
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        # A float32's own shortest digits are what JSON has too.
        cells: list[Any] = column.astype(str).tolist() if column.dtype == np.float32 else column.tolist()
        return cells
    return map(_escape_formula, column.to_pylist() if hasattr(column, "to_pylist") else column)


def _escape_formula(cell: Any) -> Any:
    """Prevents CSV injection: a spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and _A_FORMULA.match(cell) else cell
