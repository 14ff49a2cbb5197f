"""Checks that an answer doesn't depend on a type that neither the model nor its settings state.

A request doesn't show whether 4 was an integer or a float in training, whether a CSV's 4 was text, or which unit
a date had. So it is run under each reading, and is refused if their answers differ.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np
import pandas as pd

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.sameness import same
from modelpool.runtime.core.specs import UNSEEN, Array, Values
from modelpool.runtime.engines.tabular.column import DATE_TYPES

Reading: TypeAlias = Mapping[str, str]
"""A type for each of some inputs."""
Run: TypeAlias = Callable[[Reading], Values]

_MOST_MIXED_READINGS = 64
_BOOLEANS = {"true": 1, "false": 0}
_MISSING = (None, "", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")


class Readings:
    """Runs one request under each type that its untyped inputs may have had in training."""

    def __init__(self, untyped: Values, dates: Sequence[str], run: Run) -> None:
        self._run = run
        self._answers: list[tuple[Reading, Values]] = []
        self._tried: list[Reading] = []
        self._errors: list[InvalidInputError] = []
        types = {name: _possible_types(values) for name, values in untyped.items()}
        types |= dict.fromkeys(dates, (*DATE_TYPES,))
        self._try(_uniform(types))
        if all("int64" in reading.values() for reading, _ in self._answers):
            # Floats don't run, as with `~flag`. Otherwise 0 and 1 are numbers, and true and false are booleans.
            for name, values in untyped.items():
                if (numbers := _numbers(values)) is not None and np.isin(numbers, (0, 1)).all():
                    types[name] = (*dict.fromkeys((*types[name], "float64", "int64", "bool")),)
            self._try(_uniform(types))
        if all(answer[UNSEEN].any() for _, answer in self._answers):
            self._try(islice(_mixed(types), _MOST_MIXED_READINGS))
        if not self._answers:
            raise self._errors[0]

    def any_answer(self) -> Values:
        return self._answers[0][1]

    def agreed_answer(self, columns_of: Callable[[str], Sequence[str]]) -> Values:
        """Raises if the possible readings give different answers. `columns_of` names the columns in an input."""
        (reading, answer), *others = self._possible()
        for other, its_answer in others:
            if not agree(answer, its_answer) and agree(answer, self._run(reading)):  # or else it draws at random
                names = [name for name in reading if reading[name] != other[name]]
                first, second = (
                    ", ".join(f"{quote(column)} = {quote(one[name])}" for name in names for column in columns_of(name))
                    for one in (reading, other)
                )
                raise InvalidInputError(
                    "the answer depends on types that the model's file doesn't give; state those that it was fitted on "
                    f"in its settings file, as in column_types = {{ {first} }} or column_types = {{ {second} }}"
                )
        return answer

    def _possible(self) -> list[tuple[Reading, Values]]:
        """A reading is ruled out if it makes more categories that the model never saw than another does.

        Text is not ruled out in favour of numbers, since "007" may be a new category where "7" is a known one.
        """
        fewest = min(answer[UNSEEN].sum() for _, answer in self._answers)
        best = [(reading, answer) for reading, answer in self._answers if answer[UNSEEN].sum() == fewest]
        texts = {item for item in self._answers[0][0].items() if item[1] == "string"}
        return best if any(texts <= reading.items() for reading, _ in best) else [self._answers[0], *best]

    def _try(self, readings: Iterator[Reading]) -> None:
        for reading in (one for one in readings if one not in self._tried):
            self._tried.append(reading)
            try:
                self._answers.append((reading, self._run(reading)))
            except InvalidInputError as error:
                self._errors.append(error)


def read_as(values: Array, dtype: str) -> Array:
    """`dtype` is one of those in a Reading. Dates stay text."""
    if dtype in ("string", values.dtype.name, *DATE_TYPES) or (numbers := _numbers(values)) is None:
        return values
    # From 2**53 a float stands for several integers, so a neighbour shows whether the lost digits matter.
    return numbers.astype(dtype) + (np.abs(numbers) >= 2**53) if dtype == "int64" else numbers.astype(dtype)


def agree(first: Values, second: Values) -> bool:
    outputs = first.keys() - {UNSEEN}
    if not outputs <= second.keys() or any(
        first[one].dtype.hasobject != second[one].dtype.hasobject for one in outputs
    ):
        return False
    return all(same(first[name], second[name].astype(first[name].dtype)) for name in outputs)


def _possible_types(values: Array) -> tuple[str, ...]:
    """The type that was sent comes first."""
    if values.dtype == bool:
        return ("bool",)
    types = ("string",) if values.dtype.hasobject else ()
    if (numbers := _numbers(values)) is None:
        return (*types, *DATE_TYPES) if _are_dates(values) else types
    if types and all(str(cell).lower() in _BOOLEANS for cell in values):
        return (*types, "bool")
    are_whole = ((np.abs(numbers) < 2**63) & (numbers == np.trunc(numbers))).all()
    return (*types, numbers.dtype.name, "int64") if are_whole else (*types, numbers.dtype.name)


def _numbers(values: Array) -> Array | None:
    """None for text that is not all numbers, booleans and missing values, as a CSV writes them."""
    if not values.dtype.hasobject:
        return values
    words = (cell and cell.strip().lower() for cell in values)
    try:
        return np.array([np.nan if word in _MISSING else float(_BOOLEANS.get(word, word)) for word in words])
    except ValueError:
        return None


def _are_dates(texts: Array) -> bool:
    first = next(text for text in texts if text)
    return bool(first[:4].isdecimal() and pd.notna(pd.to_datetime(first, format="ISO8601", errors="coerce")))


def _uniform(types: Mapping[str, Sequence[str]]) -> Iterator[Reading]:
    """Every input as its first type, then every input as its second, and so on."""
    for at in range(max(map(len, types.values()), default=1)):
        yield {name: own[min(at, len(own) - 1)] for name, own in types.items()}


def _mixed(types: Mapping[str, Sequence[str]]) -> Iterator[Reading]:
    """Each uniform reading with one input changed."""
    for reading in _uniform(types):
        yield from ({**reading, name: other} for name, own in types.items() for other in own if other != reading[name])
