"""Runs a saved scikit-learn estimator, or any that behaves as one."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import sklearn
from sklearn.pipeline import Pipeline

from modelpool.runtime.engines.contract import Batching, LoadOptions, Model
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.engines.tabular.sklearn_files import open_estimator
from modelpool.runtime.engines.tabular.sklearn_reading import ColumnReader, crosses_rows, parts_of
from modelpool.runtime.engines.tabular.table_model import (
    MATRIX,
    Column,
    Stage,
    TableModel,
    declare_types,
    specs_of,
    version_warning,
)
from modelpool.runtime.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.phases import Phases
from modelpool.runtime.sameness import same
from modelpool.runtime.specs import Array, TensorSpec, Values

_MOST_GUESSES = 32


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"):
        estimator, saved_by = open_estimator(source, options)
        if not hasattr(estimator, "predict") and not hasattr(estimator, "transform"):
            raise LoadError(f"it holds a {type(estimator).__name__}, which has neither `predict` nor `transform`")
        if type(estimator).__name__ == "Booster":
            raise LoadError("it holds a pickled Booster; save that with `booster.save_model`, which needs no pickle")
        with failing_as(LoadError, "its columns can't be read"):
            model = EstimatorModel(estimator, options)
    model.warning = version_warning("scikit-learn", saved_by, sklearn.__version__) or model.warning
    return model


class EstimatorModel(TableModel):
    _maybe_integers: Sequence[str] = ()

    def __init__(self, estimator: Any, options: LoadOptions) -> None:
        parts = list(parts_of(estimator))
        for part in parts:
            if "n_jobs" in getattr(part, "__dict__", ()):
                _limit_threads(part, options.threads)
        self.batching = Batching(True, "its steps are the libraries' own, which treat each row by itself")
        if suspect := next(filter(None, map(crosses_rows, parts)), None):
            reason = f'it holds {quote(suspect)}, which may look across rows; if it doesn\'t, set batching = "on"'
            self.batching = Batching(False, reason)
        steps = (
            [one for one in estimator.steps if one[1] not in (None, "passthrough")]
            if type(estimator) is Pipeline
            else []
        )
        *before, (last_name, self._last) = steps or [("estimator", estimator)]
        names = _column_names(before[0][1] if before else self._last, options)
        self._is_named = bool(names)
        columns = [
            Column(name) for name in names or (f"x{at}" for at in range(getattr(estimator, "n_features_in_", 1)))
        ]
        reader = ColumnReader(columns, [name for name, kind in options.column_types if kind == "category"])
        reader.use(reader.follow(estimator, columns))
        declare_types(columns, options)
        stages: list[Stage] = [(type(step).__name__, name, step.transform) for name, step in before]
        stages = [("Columns", "columns", self._table), *stages, (type(self._last).__name__, last_name, self._answer)]
        super().__init__(
            columns, None if names else _matrix_spec(columns, hasattr(estimator, "n_features_in_")), stages
        )
        self._guess_types()
        asked = options.mlflow.predict_fn if options.mlflow else "predict"
        self.describe("probabilities" if asked == "predict_proba" else self._first_output())
        if suspect and not self.matrix:
            unsure = (one for one in columns if one.is_guessed and not one.is_unused)
            self._maybe_integers = [one.name for one in unsure if one.dtype == "float64"]

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        if not (classes := self._classes()):
            return specs_of(answer, {}) if answer else (TensorSpec(self._first_output(), "float64", None),)
        if answer is None:
            answer = {"label": _plain(np.array([[*classes.values()][0][:1]], object)[0])}  # noqa: RUF015
            answer |= {
                name: np.empty((1, len(own))) for name, own in classes.items() if hasattr(self._last, "predict_proba")
            }
        fitting = {
            name: own for name, own in classes.items() if name in answer and answer[name].shape[1:] == (len(own),)
        }
        return specs_of(answer, fitting)

    def _through(self, inputs: Values, marks: list[float]) -> Values:
        """A user's own code may treat 4 and 4.0 differently, and nothing says which of them it was trained on."""
        answer = super()._through(inputs, marks)
        if whole := {name: inputs[name].astype(np.int64) for name in self._maybe_integers if _is_whole(inputs[name])}:
            try:
                otherwise = super()._through(inputs | whole, [])
            except InvalidInputError:
                return answer
            if not _agree(answer, otherwise) and _agree(answer, super()._through(inputs, [])):
                raise InvalidInputError(
                    f"the answer depends on which of {quote([*whole])} hold integers; "
                    'say so in the model\'s settings file, as in column_types = { visits = "int64", spend = "float64" }'
                )
        return answer

    def _guess_types(self) -> None:
        """Nothing says what a user's own step takes. If numbers don't run, text is tried."""
        guessed = [one for one in self.columns if one.is_guessed and not one.is_unused and one.dtype == "float64"]
        if not guessed or self.matrix:
            return
        for texts in ([], *([one] for one in guessed[:_MOST_GUESSES]), guessed, []):
            for column in guessed:
                column.dtype = "string" if column in texts else "float64"
            with suppress(InvalidInputError):
                self._through(self.made_up(), [])
                break
        if not self.batching or not self.batching.is_safe:
            types = {column.name: column.dtype for column in guessed}
            self.warning = f"these columns' types are guesses, {quote(types)}; its settings file can set column_types"

    def _table(self, inputs: Values) -> Any:
        if self.matrix:
            matrix = inputs[MATRIX]
            return np.where(pd.isna(matrix), self.columns[0].missing, matrix) if matrix.dtype.hasobject else matrix
        rows = len(next(iter(inputs.values())))
        table = pd.DataFrame({one.name: _series(one, inputs.get(one.name), rows) for one in self.columns}, copy=False)
        return table if self._is_named else table.to_numpy()

    def _answer(self, table: Any) -> Values:
        last, name = self._last, self._first_output()
        answer = {name: _plain(last.transform(table) if name == "output" else last.predict(table))}
        if name == "label" and hasattr(last, "predict_proba"):
            given = last.predict_proba(table)
            tables = given if isinstance(given, list) else [given]
            answer |= zip(_probability_names(given), map(_plain, tables), strict=True)
        return answer

    def _first_output(self) -> str:
        return "output" if not hasattr(self._last, "predict") else "label" if self._classes() else "prediction"

    def _classes(self) -> dict[str, list[Any]]:
        if (classes := getattr(self._last, "classes_", None)) is None:
            return {}
        each = classes if isinstance(classes, list) and np.ndim(classes[0]) else [classes]
        names = _probability_names(classes if each is classes else None)
        return {name: np.asarray(own).tolist() for name, own in zip(names, each, strict=True)}


def _is_whole(values: Array) -> bool:
    return bool(((np.abs(values) < 2**53) & (values == np.trunc(values))).all())


def _agree(first: Values, second: Values) -> bool:
    return all(same(value, second[name].astype(value.dtype)) for name, value in first.items())


def _probability_names(per_output: Any) -> list[str]:
    return (
        [f"probabilities_{at}" for at in range(len(per_output))] if isinstance(per_output, list) else ["probabilities"]
    )


def _limit_threads(part: Any, threads: int) -> None:
    """scikit-learn's own `n_jobs` may start processes, and changes the order of its sums."""
    part.n_jobs = 1 if type(part).__module__.startswith("sklearn") else threads
    if hasattr(part, "_Booster") and hasattr(part._Booster, "set_param"):
        part._Booster.set_param("nthread", threads)


def _column_names(first: Any, options: LoadOptions) -> list[str]:
    names = [str(name) for name in getattr(first, "feature_names_in_", ())]
    if hasattr(first, "booster_") and names[:1] == ["Column_0"]:  # what LightGBM calls a column with no name
        return []
    signed = list(options.mlflow.column_types) if options.mlflow else []
    if hasattr(first, "booster_"):
        names = [{one.replace(" ", "_"): one for one in signed}.get(name, name) for name in names]
    return names or signed or ([] if hasattr(first, "n_features_in_") else [name for name, _ in options.column_types])


def _matrix_spec(columns: list[Column], has_width: bool) -> TensorSpec | None:
    """None for columns of several types, which no one array can hold."""
    if len(dtypes := {column.dtype for column in columns}) > 1:
        return None
    shape = (-1, len(columns)) if has_width else (-1,) if dtypes == {"string"} else (-1, -1)
    return TensorSpec(MATRIX, dtypes.pop(), shape, nullable=True)


def _series(column: Column, values: Array | None, rows: int) -> Any:
    if values is None:
        return np.full(rows, np.nan)
    if column.dtype == "datetime":
        return pd.to_datetime(values, format="ISO8601")
    if column.categories and type(column.categories[0]) is bool:
        values, given = values.astype(object), values
        values[given == 1], values[given == 0] = True, False
    elif column.as_objects and column.dtype == "float64":
        values = values.astype(object)
    if column.is_coded:
        known = pd.Index([one for one in column.categories if not isinstance(one, bytes)])
        unseen = pd.Index([*dict.fromkeys(values[~pd.isna(values) & ~pd.Index(values).isin(known)])])
        return pd.Categorical(values, known.append(unseen) if len(unseen) else known)
    if column.dtype == "string":
        return pd.Series(np.where(pd.isna(values), column.missing, values), dtype=object)
    return values


def _plain(result: Any) -> Array:
    array = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    if array.dtype.kind not in "OU":
        return array
    if all(isinstance(item, str) for item in array.flat):
        return array.astype(str).astype(object)
    if (numbers := np.array(array.tolist())).dtype.kind in "OU":
        raise InvalidInputError("its answer mixes text with numbers, which one output can't hold")
    return numbers
