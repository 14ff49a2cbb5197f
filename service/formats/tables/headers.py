"""Finds a CSV's header and delimiter.

The model's columns decide. `csv.Sniffer` fails on a title above the header, and takes `1,5;2,5` for three cells.
"""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import TensorSpec, folded
from modelpool.service.formats.tables.numbers import fits_number_column

HEADER_SEARCH_LINES = 20
_DELIMITERS = ",;\t|"


def find_header(
    lines: Sequence[str], wanted: Collection[str], takes_any_name: bool = False
) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the cells of the first line that shows the most of the wanted columns."""
    names, most, best = set(map(folded, wanted)), 0, None
    for number in range(len(lines)):
        for delimiter in _DELIMITERS:
            if (count := len(names.intersection(map(folded, next(_rows(lines[number:], delimiter), []))))) > most:
                most, best = count, (number, delimiter, next(csv.reader(lines[number:], delimiter=delimiter)))
        if most == len(names):
            break
    if best is None and takes_any_name and lines and lines[0].strip():  # the model names no column
        delimiter = max(_DELIMITERS, key=lambda one: len(next(_rows(lines, one), [])))
        best = 0, delimiter, next(_rows(lines, delimiter), [])
    if best is None:
        begins = f"it begins {quote(lines[0].rstrip())}" if lines else "it is empty"
        raise InvalidInputError(f"the table needs a header with the model's columns, {quote([*wanted])}, but {begins}")
    return best


def delimiter_if_headerless(lines: Sequence[str], specs: Mapping[str, TensorSpec]) -> str | None:
    """The delimiter of a CSV with no header, or None if it has one. Raises if the first row could be either."""
    names = set(map(folded, specs))
    readings = {one: rows for one in _DELIMITERS if (rows := [row for row in _rows(lines, one) if any(row)])}
    if not readings or any(names.issubset(map(folded, rows[0])) for rows in readings.values()):
        return None
    fitting = (one for one, rows in readings.items() if len(rows[0]) == len(specs) and (one == "," or len(specs) > 1))
    if (delimiter := next(fitting, None)) is None:
        if any(names.intersection(map(folded, row)) for rows in readings.values() for row in rows):
            return None
        raise InvalidInputError(
            f"with no header, each row needs the model's {len(specs)} columns in order, {quote([*specs])}, "
            f"but the CSV begins {quote(lines[0].rstrip())}"
        )
    rows = readings[delimiter]
    first, named = rows[0], names.intersection(map(folded, rows[0]))
    numbers = [cell for cell, spec in zip(first, specs.values(), strict=True) if not spec.numpy_dtype.hasobject]
    if names.intersection(map(folded, numbers)):
        return None
    if len(rows) > 1 and first == [*map(str, range(len(first)))]:
        raise InvalidInputError(
            f"the first row, {quote(first)}, may be data, or the header that pandas gives to columns with no names; "
            "remove it if it is a header, or else write 0.0 for its 0"
        )
    if any(cell.strip() and fits_number_column(cell) for cell in numbers):
        return delimiter
    if named or (numbers and any(names.issubset(map(folded, row)) for row in rows)):  # a header, or a title above one
        return None
    if all(map(fits_number_column, numbers)) and (numbers or len(rows) == 1):  # a lone line of text is data
        return delimiter
    raise InvalidInputError(
        f"the first row, {quote(first)}, has no number to show that it is data, and names none of the model's "
        f"columns; begin with the header {quote([*specs])}"
    )


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):  # under a wrong delimiter; a real fault is reported when the rows are read
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
