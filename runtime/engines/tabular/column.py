"""What a model expects of one column, and which of its categories a request's value means."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote, unknown
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.runtime.engines.contract import LoadOptions

_TYPES = ("float64", "float32", "int64", "int32", "bool", "string", "datetime")
_MOST_CATEGORIES_LISTED = 1000
DATE_TYPES = {f"datetime64[{unit}]": unit for unit in ("us", "ns", "ms", "s")}


class CutName(NamedTuple):
    """What is left of a category that XGBoost didn't save whole."""

    start: bytes
    length: int
    follows: str
    """The last whole name, if the names are in order."""

    def fits(self, text: str) -> bool:
        if len(text) != self.length:
            return False
        if not self.start:
            return not text.isascii() and text > self.follows
        return any(one.encode().startswith(self.start) for one in (text, text.lower(), text.upper(), text.title()))


@dataclass
class Column:
    name: str
    dtype: str = "float64"
    categories: list[Any] = field(default_factory=list)
    originals: Any = None
    """The categories as the library has them, if that differs: intervals, or integers of a narrow type."""
    aliases: dict[Any, Any] = field(default_factory=dict)
    """Other values that the model knows, each with the value that it is given for them."""
    cut_names: dict[str, CutName] = field(default_factory=dict)
    """The names that XGBoost cut short, by the placeholder that each has in `categories`."""
    is_coded: bool = False
    """Whether a booster takes it as pandas' category type."""
    takes_codes: bool = False
    """Whether it had pandas' category type, and the model's file kept only the codes."""
    refuses_unseen: bool = False
    as_objects: bool = False
    """Whether its numbers were Python objects in a column that had gaps."""
    knows_missing: bool = False
    """Whether it may have had missing values in training."""
    date_type: str | None = None
    """One of `DATE_TYPES`, if the unit is known."""
    is_stated: bool = False
    """Whether the settings file or an MLflow signature gives its type."""
    is_guessed: bool = False
    """Whether no library step reads it as it was sent, so that only made-up rows can show its type."""
    is_untyped: bool = False
    """Whether a user's own code may read it and its type is not stated. See `unstated_types.py`."""
    is_past_users_code: bool = False
    """Whether a user's own step comes before the one that knows its categories."""
    is_unused: bool = False
    is_optional: bool = False
    if_absent: float | str | None = None
    missing: Any = math.nan

    def take_categories(self, categories: Sequence[Any], is_coded: bool = False) -> None:
        plain = (one.item() if isinstance(one, np.generic) else one for one in categories)
        self.categories, self.is_coded = [one for one in plain if not is_missing(one)], is_coded
        self.knows_missing = is_coded or len(self.categories) < len(categories)
        if any(type(one).__name__ == "Interval" for one in self.categories):  # from pandas.cut
            self.dtype, self.originals, self.categories = "string", self.categories, [*map(str, self.categories)]
        elif any(isinstance(one, str) for one in self.categories):
            self.dtype = "string"
        elif any(isinstance(one, date) for one in self.categories):
            self.dtype, self.categories = "datetime", [one.isoformat() for one in self.categories]
        elif self._has_long_integers():
            self.dtype = "int64"
        elif _were_float32(self.categories):
            self.dtype = "float32"

    def _has_long_integers(self) -> bool:
        return any(type(one) is int and abs(one) >= 2**53 for one in self.categories)  # a float would lose digits

    @property
    def is_categorical(self) -> bool:
        return bool(self.categories) and not self.is_past_users_code

    def spec(self) -> TensorSpec:
        dtype = "string" if self.dtype == "datetime" else self.dtype
        if self.is_optional and dtype in ("int64", "int32", "bool") and not self._has_long_integers():
            dtype = "float64"  # which has a missing value
        empty_cell: Literal["missing", "text", "either"] = "missing"
        if "" in self.categories:
            empty_cell = "either" if self.knows_missing else "text"
        stored = "not stated" if self.is_untyped else "category" if self.is_coded else self.date_type or self.dtype
        known = tuple(one for one in self.categories if one not in self.cut_names) if self.is_categorical else ()
        return TensorSpec(
            self.name,
            dtype,
            (-1,),
            optional=self.is_unused or self.is_optional,
            nullable=True,
            unused=self.is_unused,
            if_absent=self.if_absent,
            untyped=self.is_untyped,
            empty_cell=empty_cell,
            stored_type=None if stored == dtype else stored,
            categories=known if 0 < len(known) <= _MOST_CATEGORIES_LISTED else None,
        )

    def example(self, rows: int = 1) -> Array:
        """Made-up values. With several rows the values differ, and dates have a time zone."""
        values: Sequence[Any] = range(20, 20 + rows) if rows > 1 else [1]
        if self.categories or self.dtype == "bool":
            values = self.categories[:rows] or [True, False]
        elif self.dtype == "string":
            values = [f"text {number}" for number in values] if rows > 1 else ["text"]
        elif self.dtype == "datetime":
            values = [f"{2024 - row % 50}-01-31T12:00:00{'Z' * (rows > 1)}" for row in range(rows)]
        return np.resize(np.array(values, self.spec().numpy_dtype), rows)

    def invalid(self, row: int, problem: str) -> InvalidInputError:
        return InvalidInputError(f"row {row}, column {quote(self.name)}: {problem}")

    def narrowed(self, values: Array) -> Array:
        """An optional column of integers or booleans arrives as floats, and stays so only if it has gaps."""
        if values.dtype.kind != "f" or self.dtype not in ("int64", "int32", "bool"):
            return values
        gaps = np.isnan(values)
        with np.errstate(invalid="ignore"):
            narrow = values.astype(self.dtype)
        if (wrong := ~gaps & ((narrow != values) | (np.abs(values) >= 2**53))).any():
            row = int(wrong.argmax())
            raise self.invalid(row, f"expected {self.dtype} values that a float holds exactly, got {values[row]}")
        return values if gaps.any() else narrow

    def respell(self, values: Array) -> tuple[Array, Array]:
        """The values as the model spells them, and which of them it has never seen."""
        cells, unseen, respelled = values.tolist(), np.zeros(len(values), bool), values
        meanings: dict[Any, Any] = {}
        for row, cell in enumerate(cells) if not self._known.issuperset(cells) else ():
            if cell in self._known or not isinstance(cell, str | int | float) or cell != cell:
                continue
            if cell not in meanings:
                meanings[cell] = self._meaning(row, cell)
            if meanings[cell] is None:
                unseen[row] = True
            else:
                respelled = values.copy() if respelled is values else respelled
                respelled[row] = meanings[cell]
        return respelled, unseen

    @cached_property
    def _known(self) -> frozenset[Any]:
        return frozenset([None, *self.categories, *(one for one, meant in self.aliases.items() if one == meant)])

    @cached_property
    def _by_folded(self) -> dict[str, dict[str, Any]]:
        groups: dict[str, dict[str, Any]] = {}
        for name, meant in (dict(zip(self.categories, self.categories, strict=True)) | self.aliases).items():
            if isinstance(name, str):
                groups.setdefault(_tidy(name).casefold(), {})[name] = meant
        return groups

    def _meaning(self, row: int, cell: Any) -> Any:
        if isinstance(cell, str):
            tidy = _tidy(cell)
            near = self._by_folded.get(tidy.casefold(), {})
            if len(meant := {one for name, one in near.items() if _tidy(name) == tidy} or {*near.values()}) > 1:
                raise self.invalid(row, f"{quote(cell)} could be any of the categories {quote([*near])}")
            if len(meant := meant or {name for name, cut in self.cut_names.items() if cut.fits(tidy)}) == 1:
                return meant.pop()
        if self.cut_names:
            raise self.invalid(
                row,
                f"{quote(cell)} is an unknown category, or one of the last {len(self.cut_names)}, whose names XGBoost "
                "cut short since some are not ASCII; if so, fit the model again with an OrdinalEncoder before it",
            )
        if self.refuses_unseen:
            raise self.invalid(row, f"unknown category {quote(cell)}")
        return None


def is_missing(value: Any) -> bool:
    return value is None or value != value


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _were_float32(categories: list[Any]) -> bool:
    """Whether they are widened float32 values, such as 0.10000000149011612, which a request writes as 0.1."""
    if not all(type(one) is float for one in categories):
        return False
    with np.errstate(over="ignore"):
        narrow = np.array(categories, np.float32)
    return narrow.tolist() == categories and [float(str(one)) for one in narrow] != categories


def unnamed_columns(count: int, prefix: str, options: LoadOptions) -> list[Column]:
    """The columns of a model that was fitted on an array: those in the settings, or else numbered ones."""
    names = options.columns if len(options.columns) == count else [f"{prefix}{at}" for at in range(count)]
    return [*map(Column, names)]


def declare_types(columns: Sequence[Column], options: LoadOptions) -> None:
    """Applies stated types. The settings file overrides an MLflow signature, which overrides the model."""
    by_name = {column.name: column for column in columns}
    for column in (one for one in columns if one.takes_codes and not one.is_past_users_code):
        if dict(options.column_types).get(column.name) not in ("int64", "int32"):
            raise LoadError(
                f"XGBoost didn't save which category each code of {quote(column.name)} stands for, as it does from "
                "3.1 on. Fit it again, or send the column's `cat.codes` and say so in its settings file: "
                f'column_types = {{ {quote(column.name)} = "int64" }}'
            )
    signed = {
        name: kind for name, kind in (options.mlflow.column_types if options.mlflow else {}).items() if name in by_name
    }
    for name, kind in (signed | dict(options.column_types)).items():
        if name not in by_name:
            raise LoadError(f"column_types: {unknown('column', name, by_name)}")
        if kind not in (*_TYPES, *DATE_TYPES, "category"):
            raise LoadError(f"column {quote(name)}: {unknown('type', kind, (*_TYPES, *DATE_TYPES))}")
        column = by_name[name]
        if kind in DATE_TYPES:
            column.date_type, kind = kind, "datetime"
        elif kind == signed.get(name) == "datetime":
            column.date_type = "datetime64[ns]"  # as MLflow gives it
        column.is_optional |= options.mlflow is not None and name in options.mlflow.optional_columns
        if kind != "category" and not (kind == "float64" and _were_float32(column.categories)):
            column.dtype, column.is_stated, column.is_guessed = kind, True, False
