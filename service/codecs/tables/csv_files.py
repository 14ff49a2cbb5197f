"""CSV as people save it. What could be read in two ways is refused."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any, NamedTuple

import numpy as np

from modelpool.runtime.errors import InvalidInputError, quote
from modelpool.runtime.specs import Array, TensorSpec
from modelpool.service.codecs.tables.cells import Cells, column_of
from modelpool.service.codecs.tables.columns import cell_error, folded

_DELIMITERS = ",;\t|"
_LINES_FOR_A_TITLE = 20
_MISSING_NUMBERS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_WITH_A_COMMA = re.compile(r"\s*[-+]?\d*,\d+(?:[eE][-+]?\d+)?\s*")
_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_WHOLE = re.compile(r"[-+]?\d{1,20}(?:\.0*)?")
_A_FORMULA = re.compile(r"(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)\s*[-=+@]|[\t\r]")


class Rows(NamedTuple):
    header: list[str]
    rows: Iterator[list[str]]
    delimiter: str


def read_rows(lines: Iterable[str], wanted: Collection[str]) -> Rows:
    """The header is the line, and the delimiter the one, that shows the most of the wanted columns."""
    lines = _decoded(lines)
    start, names, best = [*islice(lines, _LINES_FOR_A_TITLE)], set(map(folded, wanted)), (0, 0, 0, ",")
    for (rank, delimiter), number in product(enumerate(_DELIMITERS), range(len(start))):
        with suppress(csv.Error):
            cells = next(csv.reader(start[number:], delimiter=delimiter, skipinitialspace=True))
            best = max(best, (len(names.intersection(map(folded, cells))), -number, -rank, delimiter))
        if best[:3] == (len(names), 0, 0):  # nothing can be better
            break
    if not best[0]:
        begins = f"it begins {quote(start[0].rstrip())}" if start else "it is empty"
        raise InvalidInputError(f"the CSV needs a header with the model's columns, {quote([*wanted])}, but {begins}")
    start, delimiter = start[-best[1] :], best[3]
    header = next(csv.reader(start, delimiter=delimiter))
    # "a, b" has a space after each delimiter, unless the model was trained with the spaces in.
    is_spaced = len(header) > 1 and all(name[:1] == " " and name not in wanted for name in header[1:])
    reader = csv.reader(chain(start, lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows = _checked(reader, len(header))
    return Rows(next(rows), rows, delimiter)


def _decoded(lines: Iterable[str]) -> Iterator[str]:
    try:
        yield from lines
    except UnicodeDecodeError:
        raise InvalidInputError('the CSV is not UTF-8 text; save it as "CSV UTF-8"') from None


def _checked(reader: Iterator[list[str]], width: int) -> Iterator[list[str]]:
    count, after_empty_cells = -1, False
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
                    f"row {count} has {len(row)} cells, but the header has {width}; "
                    "a cell that holds the delimiter, such as a decimal comma, needs quotes"
                )
            count += 1
            yield row
    except csv.Error as error:
        raise InvalidInputError(f"row {max(count, 0)} is not valid CSV: {error}") from None


class CsvTable(Cells):
    def __init__(self, body: bytes, specs: Mapping[str, TensorSpec], decimal: str | None) -> None:
        header, rows, delimiter = read_rows(io.TextIOWrapper(io.BytesIO(body), "utf-8-sig", newline=""), specs)
        super().__init__(header, [*zip(*rows, strict=True)] or [()] * len(header))
        numeric = {folded(name) for name, spec in specs.items() if not spec.numpy_dtype.hasobject}
        numbers = [cells for name, cells in zip(header, self.columns, strict=True) if folded(name) in numeric]
        self.has_decimal_commas = decimal == "," or (
            not decimal and delimiter != "," and _shows_decimal_commas(numbers)
        )

    def read(self, position: int, spec: TensorSpec) -> Array:
        cells = self.columns[position]
        if spec.numpy_dtype.hasobject:
            return column_of([cell or None for cell in cells] if spec.nullable else [*cells], spec)
        if spec.dtype == "float64" and not self.has_decimal_commas and not re.search("[_nN]", "".join(cells)):
            with suppress(ValueError):
                if not np.isinf(numbers := np.array([float(cell or "nan") for cell in cells], np.float64)).any():
                    return numbers
        return column_of([self._value(row, cell.strip(), spec) for row, cell in enumerate(cells)], spec)

    def _value(self, row: int, cell: str, spec: TensorSpec) -> Any:
        if (word := cell.lower()) in _MISSING_NUMBERS:
            return None
        if word in _BOOLEANS or (spec.dtype == "bool" and word in ("0", "1")):
            return _BOOLEANS.get(word, word == "1")
        if self.has_decimal_commas and "." in cell:
            raise cell_error(row, spec, f"{quote(cell)} has a point, but the decimal mark is a comma")
        text = cell.replace(",", ".") if self.has_decimal_commas else cell
        with suppress(ValueError):
            if "_" not in text and (not np.isinf(number := float(text)) or "inf" in word):
                return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else number
        hint = "; if the comma is a decimal mark, add decimal=, to the query" if "," in cell else ""
        raise cell_error(row, spec, f"expected a number, got {quote(cell)}{hint}")


def _shows_decimal_commas(columns: Sequence[Sequence[str]]) -> bool:
    """1,5 can mean only one thing, but 1,500 can mean two."""
    marked = (cell for cells in columns if "," in "".join(cells) for cell in cells if _WITH_A_COMMA.fullmatch(cell))
    return any(not _MAYBE_THOUSANDS.fullmatch(cell) for cell in marked)


def write_csv(columns: Mapping[str, Any]) -> bytes:
    writer = csv.writer(stream := io.StringIO(), lineterminator="\r\n")
    writer.writerow(map(_inert, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return stream.getvalue().encode()


def _cells(column: Any) -> Iterable[Any]:
    if isinstance(column, np.ndarray) and not column.dtype.hasobject:
        # A float32's own shortest digits are what JSON has too.
        cells: list[Any] = column.astype(str).tolist() if column.dtype == np.float32 else column.tolist()
        return cells
    return map(_inert, column.to_pylist() if hasattr(column, "to_pylist") else column)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and _A_FORMULA.match(cell) else cell
