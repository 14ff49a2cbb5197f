"""Parses numbers in CSV cells. 1,5 can mean only one thing, but 1,500 and 1.500 can each mean two."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import TensorSpec, folded
from modelpool.service.formats.tables.columns import cell_error

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_WHOLE = re.compile(r"[-+]?\d{1,20}(?:\.0*)?")
_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '\u2019\u00a0\u202f"
# Thousands, or India's lakhs, with one separator throughout.
_GROUPS = r"[1-9]\d{0,2}+(?P<separator>[%s])(?:\d{2,3}(?P=separator))*\d{3}"
_GROUPED = {
    mark: re.compile(rf"[-+]?{_GROUPS % (other + _SPACERS)}(?:[{mark}]\d*)?") for mark, other in _OTHER_MARK.items()
}


def _cell_like(pattern: str) -> re.Pattern[str]:
    """A regex that finds a matching cell among many joined by NULs, which is far quicker than trying each."""
    return re.compile(rf"\0\s*+[-+]?+(?:{pattern})\s*(?=\0)")


_AMBIGUOUS = r"[1-9]\d{0,2}+[%s]\d{3}\s*(?=\0)"
_KINDS = {
    **{("sure", mark): _cell_like(rf"(?!{_AMBIGUOUS % mark})\d*[{mark}]\d+(?:[eE][-+]?\d+)?") for mark in ".,"},
    **{("ambiguous", mark): _cell_like(_AMBIGUOUS % mark) for mark in ".,"},
    ("grouped", ""): _cell_like(rf"(?!{_AMBIGUOUS % '.,'}){_GROUPS % ('.,' + _SPACERS)}(?:[.,]\d*)?"),
}


class _Cell(NamedTuple):
    row: int
    spec: TensorSpec
    text: str


def read_number(text: str, decimal: str) -> float | None:
    if grouped := _GROUPED[decimal].fullmatch(text):
        text = text.replace(grouped["separator"], "")
    if "_" in text or _OTHER_MARK[decimal] in text:
        return None
    with suppress(ValueError):
        if not math.isinf(number := float(text := text.replace(",", "."))) or "inf" in text.lower():
            return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else number
    return None


def read_cell(row: int, spec: TensorSpec, text: str, decimal: str) -> Any:
    if (word := text.lower()) in _MISSING:
        return None
    if word in _BOOLEANS or (spec.dtype == "bool" and word in ("0", "1")):
        return _BOOLEANS.get(word, word == "1")
    if (number := read_number(text, decimal)) is None:
        is_for_the_other = read_number(text, _OTHER_MARK[decimal]) is not None
        cause = f", but the decimal mark is {quote(decimal)}" * is_for_the_other
        raise cell_error(row, spec, f"expected a number, got {quote(text)}{cause or spec.type_advice(text)}")
    return number


def fits_number_column(text: str) -> bool:
    """Whether the text is a number, a boolean or a missing value."""
    word = text.strip().lower()
    return word in _MISSING or word in _BOOLEANS or any(read_number(word, mark) is not None for mark in ".,")


def number_columns(header: Sequence[str], specs: Mapping[str, TensorSpec]) -> dict[int, TensorSpec]:
    """The columns that are read as numbers, by their place."""
    near = {folded(name): spec for name, spec in specs.items()}
    found = ((place, specs.get(name) or near.get(folded(name))) for place, name in enumerate(header))
    used = ((place, spec) for place, spec in found if spec and not spec.unused)
    return {place: spec for place, spec in used if spec.untyped or not spec.numpy_dtype.hasobject}


def find_decimal(parts: Iterable[Sequence[Sequence[str]]], specs: Mapping[int, TensorSpec], default: str | None) -> str:
    """The decimal mark that a file's numbers show, or else `default`. Each part is a list of rows."""
    first: dict[tuple[str, str], _Cell] = {}
    places, done = [*specs], 0
    for rows in parts:
        cells = [row[place] for row in rows for place in places]
        text = "\0".join(["", *cells, ""])
        for kind, pattern in _KINDS.items():
            is_known = kind in first or ("sure", kind[1]) in first
            if not is_known and kind[1] in text and (found := pattern.search(text)):
                at = next(at for at, cell in enumerate(cells) if found[0][1:] in cell.split("\0"))
                row, column = divmod(at, len(places))
                first[kind] = _Cell(done + row, specs[places[column]], cells[at].strip())
        done += len(rows)
    shown = sorted((mark for mark in ".," if ("sure", mark) in first), key=lambda mark: first["sure", mark].row)
    if len(shown) > 1:
        one, other = (first["sure", mark] for mark in shown)
        problem = f"{quote(other.text)} has another decimal mark than {quote(one.text)}; write every number with one"
        raise cell_error(other.row, other.spec, problem)
    decimal = shown[0] if shown else default
    for kind, cell in first.items():
        if kind[1] != decimal:
            raise _ask_for_decimal(cell, shown)
    return decimal or "."


def _ask_for_decimal(cell: _Cell, shown: Sequence[str]) -> InvalidInputError:
    """Thousands separators are read only once the mark is stated, since a wrong guess is out by a thousand."""
    marks = [mark for mark in shown or ".," if read_number(cell.text, mark) is not None]
    if not marks:
        return cell_error(cell.row, cell.spec, f"expected a number like the file's others, got {quote(cell.text)}")
    options = " or ".join(f"decimal={mark}" for mark in marks)
    problem = f"{quote(cell.text)} may have a thousands separator, so state the file's decimal mark"
    return cell_error(cell.row, cell.spec, f"{problem}: add {options} to the query")
