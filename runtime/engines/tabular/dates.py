"""Reads columns of ISO 8601 dates."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta, timezone
from typing import Any

import numpy as np
import pandas as pd

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.engines.tabular.column import DATE_TYPES, Column

_MOST_OFFSETS = 64


def by_offset(columns: Sequence[Column], inputs: Values, types: Mapping[str, str]) -> Iterator[tuple[Array, Values]]:
    """For each UTC offset, the rows that have it, and all the rows' dates in it. `types` gives each column's unit.

    A pandas column has one time zone, and in UTC a model that reads the hour would see another time of day.
    """
    instants, offsets = zip(*(_read(one, inputs[one.name], types[one.name]) for one in columns), strict=True)
    of_rows = list(zip(*offsets, strict=True))
    if len(kinds := dict.fromkeys(of_rows) or {(None,) * len(columns): None}) > _MOST_OFFSETS:
        raise InvalidInputError(f"the dates have over {_MOST_OFFSETS} mixes of UTC offsets; send fewer rows at once")
    for kind in kinds:
        dates = {
            column.name: utc.tz_convert(None if offset is None else timezone(offset))
            for column, utc, offset in zip(columns, instants, kind, strict=True)
        }
        yield np.array([one == kind for one in of_rows], bool), dates


def _read(column: Column, values: Array, date_type: str) -> tuple[Any, list[timedelta | None]]:
    """The dates in UTC, and each one's offset. A missing date takes the first date's."""
    instants = pd.to_datetime(values, format="ISO8601", utc=True, errors="coerce")
    offsets: dict[str, timedelta | None] = {}
    unit, first = DATE_TYPES[date_type], None
    for row, (text, is_unread) in enumerate(zip(values.tolist(), instants.isna(), strict=True)):
        if text in offsets or text in (None, "", "NaT"):
            continue
        if is_unread or text.isalpha():  # pandas reads "now" and "today"
            raise column.invalid(row, f"expected a date such as 2024-01-31 or 2024-01-31T12:00:00, got {quote(text)}")
        try:  # nanoseconds may be dropped, so that every date can be read in two units
            offsets[text] = pd.Timestamp(text).as_unit(unit, round_ok=unit == "us").utcoffset()
        except ValueError:
            raise column.invalid(row, f"{quote(text)} doesn't fit the type {date_type}") from None
        first = first or text
        if (offsets[text] is None) != (offsets[first] is None):
            raise column.invalid(row, f"only one of {quote(text)} and {quote(first)} has a UTC offset")
    usual = offsets[first] if first else None
    return instants.as_unit(unit), [offsets.get(text, usual) for text in values.tolist()]
