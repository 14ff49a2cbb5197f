"""Reads an Excel workbook's table as CSV cells. It is imported only when one is given."""

import warnings
from collections.abc import Iterator, Mapping
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

from modelpool.runtime.core.errors import InvalidInputError, missing_extra, quote
from modelpool.runtime.core.specs import TensorSpec, folded
from modelpool.service.formats.tables.csv_files import checked_rows
from modelpool.service.formats.tables.headers import HEADER_SEARCH_LINES
from modelpool.service.formats.tables.numbers import find_decimal, number_columns

try:
    import openpyxl
except ImportError:
    raise InvalidInputError(f"reading an .xlsx file {missing_extra('tables')}") from None


def read_workbook(
    stream: IO[bytes], specs: Mapping[str, TensorSpec], decimal: str | None
) -> tuple[list[str], list[list[str]], str]:
    """The header, the rows, and the decimal mark of their numbers."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it wouldn't save again
            values, formulas = (openpyxl.load_workbook(stream, read_only=True, data_only=one) for one in (True, False))
            title, above = _find_table(values, specs)
            table = [*islice(_values(values[title], formulas[title]), above, None)]
    except InvalidInputError:
        raise
    except Exception as error:  # a damaged file raises whatever the zip or the XML parser does
        raise InvalidInputError(f"the file can't be read as an .xlsx workbook: {quote(str(error))}") from error
    width = max(map(len, table))
    header, *rows = (row + [None] * (width - len(row)) for row in table)  # a sheet doesn't store its empty cells
    header = [*map(_text, header)]
    numbers = number_columns(header, specs)
    # Only a number that is stored as text can be read in two ways.
    texts = [[cell if isinstance(cell, str) else "" for cell in row] for row in rows]
    decimal = decimal or find_decimal([texts], numbers, None)
    cells = ([_text(cell, decimal if at in numbers else ".") for at, cell in enumerate(row)] for row in rows)
    return header, [*checked_rows(cells, width)], decimal


def _find_table(workbook: Any, specs: Mapping[str, TensorSpec]) -> tuple[str, int]:
    """The sheet that shows the most of the model's columns, and how many rows lie above its header."""
    names, counts = set(map(folded, specs)), {}
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs write wrong ones
            start = islice(sheet.values, HEADER_SEARCH_LINES)
            counts[sheet.title] = [len(names.intersection(folded(_text(cell)) for cell in row)) for row in start]
    if not (most := max((count for one in counts.values() for count in one), default=0)):
        raise InvalidInputError(f"no sheet has a header with the model's columns, {quote([*specs])}")
    if len(titles := [title for title, one in counts.items() if most in one]) > 1:
        raise InvalidInputError(f"the sheets {quote(titles)} each have the model's columns; hide all but one")
    return titles[0], counts[titles[0]].index(most)


def _values(sheet: Any, with_formulas: Any) -> Iterator[list[Any]]:
    with_formulas.reset_dimensions()
    for cells, written in zip(sheet.rows, with_formulas.rows, strict=True):
        for cell, source in zip(cells, written, strict=True):
            if cell.value is None and source.data_type == "f" and cell.data_type != "str":  # "str" is a result of ""
                raise InvalidInputError(
                    f"the formula in {source.coordinate} has no saved result; save the file from a spreadsheet"
                )
        yield [cell.value for cell in cells]


def _text(cell: Any, decimal: str = ".") -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime) and cell.time() == time():  # a sheet has no type for a date alone
        return str(cell.date())
    return "" if cell is None else str(cell)
