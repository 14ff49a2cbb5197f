"""What the three engines share: specs from columns, an example, traces, and errors that name a cell."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from modelpool.runtime.engines.contract import LoadOptions, WorkerModel
from modelpool.runtime.engines.faults import running
from modelpool.runtime.errors import InvalidInputError, LoadError, quote, unknown
from modelpool.runtime.specs import DEFAULT_METHOD, Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.tracing import Operator, Profile

Stage: TypeAlias = tuple[str, str, Callable[[Any], Any]]
"""A step's kind, its name, and the function from the last step's result to its own."""

MATRIX = "X"
_TYPES = ("float64", "float32", "int64", "int32", "bool", "string", "datetime")


@dataclass
class Column:
    name: str
    dtype: str = "float64"
    categories: list[Any] = field(default_factory=list)
    is_coded: bool = False
    """Whether a booster takes it as pandas' category type."""
    as_objects: bool = False
    """Whether its numbers were Python objects in a column that had gaps."""
    is_guessed: bool = False
    is_unused: bool = False
    missing: Any = math.nan

    def take_categories(self, categories: Sequence[Any], is_coded: bool = False) -> None:
        self.categories, self.is_coded = [one for one in categories if not is_missing(one)], is_coded
        if any(isinstance(one, str) for one in self.categories):
            self.dtype = "string"
        elif any(isinstance(one, date) for one in self.categories):
            self.dtype, self.categories = "datetime", [one.isoformat() for one in self.categories]
        elif any(type(one) is int and abs(one) >= 2**53 for one in self.categories):  # a float would lose digits
            self.dtype = "int64"

    def spec(self) -> TensorSpec:
        dtype = "string" if self.dtype == "datetime" else self.dtype
        return TensorSpec(self.name, dtype, (-1,), optional=self.is_unused, nullable=True, unused=self.is_unused)

    def example(self) -> Array:
        usual = {"string": "text", "datetime": "2024-01-31T12:00:00"}.get(self.dtype, 1)
        return np.array(self.categories[:1] or [usual], self.spec().numpy_dtype)


def is_missing(value: Any) -> bool:
    return value is None or value != value


def declare_types(columns: Sequence[Column], options: LoadOptions) -> None:
    """The settings file's types, over an MLflow signature's, over those that the model itself suggests."""
    by_name = {column.name: column for column in columns}
    signed = {
        name: kind for name, kind in (options.mlflow.column_types if options.mlflow else {}).items() if name in by_name
    }
    for name, kind in (signed | dict(options.column_types)).items():
        if name not in by_name:
            raise LoadError(f"column_types: {unknown('column', name, by_name)}")
        if kind not in (*_TYPES, "category"):
            raise LoadError(f"column {quote(name)}: {unknown('type', kind, _TYPES)}")
        if kind != "category":
            by_name[name].dtype, by_name[name].is_guessed = kind, False


def version_warning(library: str, saved: str | None, installed: str) -> str | None:
    if saved in (None, installed):
        return None
    return f"it was saved by {library} {saved}, and {installed} runs it, so its answers may differ"


class TableModel(WorkerModel):
    keeps_no_state = True

    def __init__(self, columns: list[Column], matrix: TensorSpec | None, stages: Sequence[Stage]) -> None:
        """It takes the matrix if there is one, and otherwise the columns. The last stage gives the outputs."""
        self.columns, self.matrix, self._stages = columns, matrix, stages

    def describe(self, predicts: str) -> None:
        """`predicts` is the output that the library's own `predict` gives."""
        inputs = (self.matrix,) if self.matrix else tuple(column.spec() for column in self.columns)
        self.example, answer = self.made_up(), None
        with suppress(InvalidInputError):
            answer = self.run(DEFAULT_METHOD, self.example, ())
        if answer is None:
            self.example = None
        self.methods = {DEFAULT_METHOD: MethodSpec(DEFAULT_METHOD, inputs, self.outputs(answer))}
        self.properties = {**self.properties, "predicts": predicts}

    @abstractmethod
    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        """`answer` is for the example, if that ran."""

    def made_up(self) -> Values:
        cells = {column.name: column.example() for column in self.columns if not column.is_unused or self.matrix}
        if self.matrix is None:
            return cells
        return {MATRIX: np.column_stack([*cells.values()]) if self.matrix.shape != (-1,) else [*cells.values()][0]}  # noqa: RUF015

    def plan(self, method: str) -> list[Operator]:
        return [Operator(kind, name, preferred_compute_unit="cpu") for kind, name, _ in self._stages]

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        return self.trace(method, inputs, outputs, timed=False)[0]

    def trace(self, method: str, inputs: Values, outputs: Sequence[str], timed: bool = True) -> tuple[Values, Profile]:
        if len(counts := {len(value) for value in inputs.values()}) > 1:
            raise InvalidInputError(
                f"the columns must have the same number of rows, got {min(counts)} and {max(counts)}"
            )
        if counts == {0} and self.example is not None:  # the libraries refuse an empty table
            return {name: value[:0] for name, value in self._through(self.example, []).items()}, Profile([], 0)
        marks = [perf_counter()]
        try:
            answer = self._through(inputs, marks)
        except InvalidInputError as error:
            raise self._cell_at_fault(inputs) or error from None
        profile = Profile.end_to_end(self.plan(method), (np.diff(marks) * 1e6).tolist()) if timed else Profile([], 0)
        return answer, Profile(profile.operators, profile.duration_us)

    def _through(self, inputs: Values, marks: list[float]) -> Values:
        value: Any = inputs
        with running():
            for _, _, step in self._stages:
                value = step(value)
                marks.append(perf_counter())
        answer: Values = value
        return answer

    def _cell_at_fault(self, inputs: Values) -> InvalidInputError | None:
        """The first missing or unknown value that, put in a row that runs, stops it from running."""
        if self.example is None:
            return None
        for at, column in enumerate(self.columns):
            name, cell = (
                (MATRIX, np.s_[:, at] if inputs[MATRIX].ndim > 1 else ...) if self.matrix else (column.name, ...)
            )
            values, known = inputs[name][cell].tolist() if name in inputs else [], set(column.categories)
            missing = next((row for row, value in enumerate(values) if is_missing(value)), None)
            strange = next(
                (row for row, one in enumerate(values) if known and not is_missing(one) and one not in known), None
            )
            for row in (row for row in (missing, strange) if row is not None):
                trial = {key: value.copy() for key, value in self.example.items()}
                trial[name][cell] = values[row]
                try:
                    self._through(trial, [])
                except InvalidInputError:
                    what = (
                        "a missing value"
                        if row == missing
                        else f"{quote(values[row])}, a category that it has not seen"
                    )
                    return InvalidInputError(f"row {row}, column {quote(column.name)}: the model can't take {what}")
        return None


def specs_of(answer: Mapping[str, Array], classes: Mapping[str, Sequence[Any]]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(
            name,
            "string" if value.dtype.hasobject else value.dtype.name,
            (-1, *value.shape[1:]),
            classes=tuple(map(_class_name, classes[name])) if name in classes else None,
        )
        for name, value in answer.items()
    )


def _class_name(label: Any) -> int | str:
    return label if type(label) in (int, str) else re.sub(r"\.0$", "", str(label))
