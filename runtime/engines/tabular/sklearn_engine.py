"""Runs a saved scikit-learn estimator, or any that behaves as one."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import TensorSpec, Values
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.engines.tabular.column import DATE_TYPES, Column, declare_types
from modelpool.runtime.engines.tabular.dates import by_offset
from modelpool.runtime.engines.tabular.sklearn_files import open_estimator
from modelpool.runtime.engines.tabular.sklearn_inputs import EstimatorInputs, as_series
from modelpool.runtime.engines.tabular.sklearn_outputs import EstimatorOutputs
from modelpool.runtime.engines.tabular.sklearn_reading import ColumnReader, crosses_rows, parts_of, steps_of
from modelpool.runtime.engines.tabular.sklearn_trial import allow_text, find_types
from modelpool.runtime.engines.tabular.table_model import MATRIX, Stage, TableModel
from modelpool.runtime.engines.tabular.unstated_types import Reading, Readings, read_as


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"):
        estimator = open_estimator(source, options)
        if not hasattr(estimator, "predict") and not hasattr(estimator, "transform"):
            raise LoadError(f"it holds a {type(estimator).__name__}, which has neither `predict` nor `transform`")
        if type(estimator).__name__ == "Booster":
            raise LoadError("it holds a pickled Booster; save that with `booster.save_model`, which needs no pickle")
        with failing_as(LoadError, "its columns can't be read"):
            return EstimatorModel(estimator, options)


class EstimatorModel(TableModel):
    batching = Batching(True, "its steps are the libraries' own, which treat each row by itself")

    def __init__(self, estimator: Any, options: LoadOptions) -> None:
        parts = list(parts_of(estimator))
        for part in parts:
            if "n_jobs" in getattr(part, "__dict__", ()):
                _limit_threads(part, options.threads)
        if suspect := next(filter(None, map(crosses_rows, parts)), None):
            reason = f'it holds {quote(suspect)}, which may look across rows; if it doesn\'t, set batching = "on"'
            self.batching = Batching(False, reason)
        inputs = EstimatorInputs(estimator, options)
        if not inputs.dict_keys:
            self._read_columns(estimator, inputs.columns, options)
        declare_types(inputs.columns, options)
        for one in inputs.columns if suspect and not inputs.dict_keys else ():
            one.is_untyped = not one.is_stated and not one.is_unused and (one.is_guessed or "float" in one.dtype)
        if untyped := [one.name for one in inputs.columns if one.is_untyped]:
            # Another caller's 1.5 would rule out that this one's 4 is an integer.
            reason = f"{self.batching.reason}, and state the `column_types` of {quote(untyped)}"
            self.batching = Batching(False, reason, can_be_forced=False)
        *before, (last_name, last) = steps_of(estimator)
        self._outputs = EstimatorOutputs(last, options.mlflow.predict_fn if options.mlflow else "predict")
        stages: list[Stage] = [
            ("Columns", "columns", inputs.table),
            *((type(step).__name__, name, step.transform) for name, step in before),
            (type(last).__name__, last_name, lambda table: self._outputs.compute(table, self.params)),
        ]
        super().__init__(inputs, stages, options)
        example = find_types(inputs, self._try)
        if not inputs.matrix:
            example = allow_text(inputs, example, self._try)
        self.describe(self._outputs.predicts, example or inputs.made_up())

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        return self._outputs.specs(answer)

    def _read_columns(self, estimator: Any, columns: list[Column], options: LoadOptions) -> None:
        """Also adds a step after each of the user's own, which matches the categories that it made."""
        reader = ColumnReader(columns, [name for name, kind in options.column_types if kind == "category"])
        reader.use(reader.follow(estimator, columns))
        for pipeline, step, inner in reader.after_users_code:
            at = next(at for at, (_, one) in enumerate(pipeline.steps) if one is step)
            respelling = (f"categories for {pipeline.steps[at][0]}", FunctionTransformer(partial(self._respell, inner)))
            pipeline.steps = [*pipeline.steps[:at], respelling, *pipeline.steps[at:]]
            self.inner_columns = [*self.inner_columns, *inner.values()]

    def _respell(self, columns: Mapping[int, Column], made: Any) -> Any:
        table = made.copy() if isinstance(made, pd.DataFrame) else np.array(made, object)
        is_changed = False
        for at, column in columns.items():
            given = np.asarray(getattr(table, "iloc", table)[:, at], object)
            values, unseen = column.respell(given)
            self.count_unseen(column, unseen)
            if values is given and not column.cut_names:
                continue
            is_changed = True
            if isinstance(table, pd.DataFrame):
                table.isetitem(at, as_series(column, values) if column.is_coded else values)
            else:
                table[:, at] = values
        return table if is_changed else made

    def _through(self, inputs: Values) -> Values:
        every = [one.name for one in self.inputs.columns]
        return self._readings(inputs).agreed_answer(lambda name: every if self.inputs.matrix else [name])

    def _try(self, inputs: Values) -> Values:
        return self._readings(inputs).any_answer()

    def _readings(self, inputs: Values) -> Readings:
        given = [one for one in self.inputs.columns if one.name in inputs]
        untyped = [one.name for one in given if one.is_untyped and one.dtype != "datetime"]
        if (matrix := self.inputs.matrix) and "float" in matrix.dtype:
            untyped = [MATRIX] if any(one.is_untyped for one in self.inputs.columns) else []
        dates = [one.name for one in given if one.dtype == "datetime" and not one.date_type]
        stated = {one.name: one.date_type for one in given if one.date_type}

        def run(reading: Reading) -> Values:
            read = {name: read_as(inputs[name], dtype) for name, dtype in reading.items()}
            return self._in_each_offset(inputs | read, {**stated, **reading})

        return Readings({name: inputs[name] for name in untyped}, dates, run)

    def _in_each_offset(self, inputs: Values, types: Reading) -> Values:
        """Runs the rows once for each UTC offset among their dates, and takes each row's answer from its own."""
        dated = [one for one in self.inputs.columns if types.get(one.name) in DATE_TYPES]
        answer: Values = {}
        for rows, dates in by_offset(dated, inputs, types) if dated else ():
            part = super()._through(inputs | dates)
            if answer and any(len(value) != len(rows) for value in part.values()):
                raise InvalidInputError("the model's answer is not by row, so its dates must have one UTC offset")
            for name, value in answer.items():
                value[rows] = part[name][rows]
            answer = answer or {name: value.copy() for name, value in part.items()}
        return answer or super()._through(inputs)


def _limit_threads(part: Any, threads: int) -> None:
    """scikit-learn's own `n_jobs` may start processes, and changes the order of its sums."""
    part.n_jobs = 1 if type(part).__module__.startswith("sklearn") else threads
    if hasattr(part, "_Booster") and hasattr(part._Booster, "set_param"):
        part._Booster.set_param("nthread", threads)
