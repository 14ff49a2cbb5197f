"""What the three engines share: specs from columns, an example, traces, and errors that name a cell."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import DEFAULT_METHOD, PARAMS, UNSEEN, Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import LoadOptions, WorkerModel
from modelpool.runtime.engines.faults import running
from modelpool.runtime.engines.tabular.column import Column, is_missing

Stage: TypeAlias = tuple[str, str, Callable[[Any], Any]]
"""A step's kind, its name, and the function from the last step's result to its own."""

MATRIX = "X"


@dataclass
class Inputs:
    """A model takes the matrix if there is one, and otherwise the columns by name."""

    columns: list[Column]
    matrix: TensorSpec | None = None

    def made_up(self, rows: int = 1) -> Values:
        if self.matrix is None:
            return {column.name: column.example(rows) for column in self.columns if not column.is_unused}
        cells = [column.example(rows) for column in self.columns]
        return {MATRIX: cells[0] if self.matrix.shape == (-1,) else np.column_stack(cells)}


class TableModel(WorkerModel):
    keeps_no_state = True
    inner_columns: Sequence[Column] = ()
    """Columns of categories that a user's own step gives to an encoder."""

    def __init__(self, inputs: Inputs, stages: Sequence[Stage], options: LoadOptions) -> None:
        """The last stage gives the outputs."""
        self.inputs, self._stages, self._mlflow = inputs, stages, options.mlflow
        self._categorical = [(at, one) for at, one in enumerate(inputs.columns) if one.is_categorical]
        self._optional = [one for one in inputs.columns if one.is_optional and not one.is_unused]
        counted = (*(one for _, one in self._categorical), *self.inner_columns)
        self._counted = {name: at for at, name in enumerate(dict.fromkeys(one.name for one in counted))}
        self._marks: list[float] = []
        """When the last run began, and when each of its stages ended."""
        self.params: Mapping[str, Any] = self._mlflow.with_defaults({}) if self._mlflow else {}
        """MLflow's params for the run in progress."""

    def describe(self, predicts: str, example: Values) -> None:
        """`predicts` is the output that MLflow gives, or else the library's own `predict`."""
        inputs = (self.inputs.matrix,) if self.inputs.matrix else tuple(column.spec() for column in self.inputs.columns)
        answer = None
        with suppress(InvalidInputError):
            answer, self.example = self.run(DEFAULT_METHOD, example, ()), example
        params = tuple(self._mlflow.params) if self._mlflow else ()
        method = MethodSpec(DEFAULT_METHOD, inputs, self.outputs(answer), categorical=(*self._counted,), params=params)
        self.methods, self.properties = {DEFAULT_METHOD: method}, {**self.properties, "predicts": predicts}

    @abstractmethod
    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        """`answer` is for the example, if that ran."""

    def plan(self, method: str) -> list[Operator]:
        return [Operator(kind, name, preferred_compute_unit="cpu") for kind, name, _ in self._stages]

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        inputs = dict(inputs)
        if self._mlflow:
            self.params = self._mlflow.with_defaults(inputs.pop(PARAMS, {}))
        elif PARAMS in inputs:  # meant for the version that this one is tried against
            raise InvalidInputError("it has no MLflow signature, and so takes no params")
        if len(counts := {len(value) for value in inputs.values()} or {0}) > 1:
            raise InvalidInputError(
                f"the columns must have the same number of rows, got {min(counts)} and {max(counts)}"
            )
        if counts == {0} and self.example is not None:  # the libraries refuse an empty table
            answer = {name: value[:0] for name, value in self._through(self.example).items()}
            self._marks = []
        else:
            try:
                answer = self._through(inputs)
            except InvalidInputError as error:
                is_the_librarys = error.__cause__ is not None  # our own errors already name their cell
                raise (self._cell_at_fault(inputs) if is_the_librarys else None) or error from None
        wanted = outputs or [name for name in answer if name != UNSEEN]
        return {name: answer[name] for name in wanted}

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        answer = self.run(method, inputs, outputs)
        durations = (np.diff(self._marks) * 1e6).tolist()
        return answer, Profile.end_to_end(self.plan(method), durations) if durations else Profile([], 0)

    def count_unseen(self, column: Column, rows: Array) -> None:
        if len(rows) == len(self._unseen):  # a user's own step may have changed the rows
            self._unseen[:, self._counted[column.name]] |= rows

    def _through(self, inputs: Values) -> Values:
        marks = [perf_counter()]
        with running():
            rows = max(map(len, inputs.values()), default=0)
            self._unseen = np.zeros((rows, len(self._counted)), bool)
            value: Any = self._as_in_training(inputs, rows)
            for _, _, step in self._stages:
                value = step(value)
                marks.append(perf_counter())
        self._marks = marks
        answer: Values = value | {UNSEEN: self._unseen}
        return answer

    def _as_in_training(self, inputs: Values, rows: int) -> Values:
        matrix = self.inputs.matrix
        inputs = {name: value.copy() if matrix and self._categorical else value for name, value in inputs.items()}
        for column in () if matrix else self._optional:
            if column.name not in inputs:
                inputs[column.name] = np.full(rows, column.if_absent, column.spec().numpy_dtype)
            if column.dtype != "datetime":
                inputs[column.name] = column.narrowed(inputs[column.name])
        for at, column in self._categorical:
            if column.dtype == "datetime":
                dates = inputs[column.name]
                unseen = dates.notna() & ~dates.isin([*map(datetime.fromisoformat, column.categories)])
            elif matrix:
                inputs[MATRIX][:, at], unseen = column.respell(inputs[MATRIX][:, at])
            else:
                inputs[column.name], unseen = column.respell(inputs[column.name])
            self.count_unseen(column, unseen)
        return inputs

    def _cell_at_fault(self, inputs: Values) -> InvalidInputError | None:
        """The first missing or unknown value that, put in a row that runs, stops it from running."""
        unseen = {name: self._unseen[:, at] for name, at in self._counted.items()}
        if self.example is None or not self._runs(self.example):  # it may not, with this request's params
            return None
        for at, column in enumerate(self.inputs.columns):
            name = MATRIX if self.inputs.matrix else column.name
            cell = np.s_[:, at] if self.example.get(name, np.empty(0)).ndim > 1 else ...
            values = inputs[name][cell].tolist() if name in inputs else []
            missing = next((row for row, value in enumerate(values) if is_missing(value)), None)
            strange = next(iter(np.flatnonzero(unseen.get(column.name, ())).tolist()), None)
            for row in (row for row in (missing, strange) if row is not None and name in self.example and values):
                trial = {key: value.copy() for key, value in self.example.items()}
                if trial[name].dtype != inputs[name].dtype:  # an untyped column has the type that was sent
                    trial[name] = np.empty(trial[name].shape, inputs[name].dtype)
                trial[name][cell] = values[row]
                if not self._runs(trial):
                    unknown = f"{quote(values[row])}, a category that it has not seen"
                    return column.invalid(
                        row, f"the model can't take {'a missing value' if row == missing else unknown}"
                    )
        return None

    def _runs(self, inputs: Values) -> bool:
        try:
            self._through(inputs)
        except InvalidInputError:
            return False
        return True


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
