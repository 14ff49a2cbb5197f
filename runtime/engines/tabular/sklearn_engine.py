"""Runs a saved scikit-learn estimator, or any that behaves as one."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.sameness import same
from modelpool.runtime.core.specs import Array, TensorSpec, Values
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.engines.tabular.column import Column, declare_types, unnamed_columns
from modelpool.runtime.engines.tabular.dates import by_offset
from modelpool.runtime.engines.tabular.sklearn_files import open_estimator
from modelpool.runtime.engines.tabular.sklearn_reading import (
    ColumnReader,
    columns_of_dicts,
    crosses_rows,
    first_step,
    parts_of,
)
from modelpool.runtime.engines.tabular.sklearn_trial import fault_for_any_input
from modelpool.runtime.engines.tabular.table_model import MATRIX, Stage, TableModel, specs_of

_MOST_GUESSES = 32
_VARIED_ROWS = 64
_OUTPUTS = {"predict_log_proba": "log_probabilities", "predict_joint_log_proba": "joint_log_probabilities"}


class _Form(NamedTuple):
    """One way to give an estimator its input."""

    dtypes: Mapping[str, str]
    flat: Literal["array", "series"] | None = None
    """For one that takes a list of texts, and would read a table's header in its place."""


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
        columns = self._read_columns(estimator, options)
        declare_types(columns, options)
        *before, (last_name, self._last) = _steps_of(estimator)
        stages: list[Stage] = [(type(step).__name__, name, step.transform) for name, step in before]
        stages = [("Columns", "columns", self._table), *stages, (type(self._last).__name__, last_name, self._answer)]
        super().__init__(columns, None, stages, options)
        predicts = self._choose_output(options.mlflow.predict_fn if options.mlflow else "predict")
        self.describe(predicts, self._find_a_form())
        unsure = {one.name: one.dtype for one in columns if one.is_guessed and not one.is_unused}
        if suspect and unsure and not self.matrix:
            self._maybe_integers = [name for name, dtype in unsure.items() if dtype == "float64"]
            self.warning = f"these columns' types are guesses, {quote(unsure)}; its settings file can set column_types"

    def _read_columns(self, estimator: Any, options: LoadOptions) -> list[Column]:
        first = first_step(estimator)
        self._has_width, self._is_given_names = hasattr(first, "n_features_in_"), bool(options.columns)
        self._dict_keys = columns_of_dicts(first) if isinstance(first, DictVectorizer) else {}
        names = _column_names(_steps_of(estimator)[0][1], options)
        self._is_named = bool(names or self._dict_keys)
        if self._dict_keys:
            return [*self._dict_keys.values()]
        width = first.n_features_in_ if self._has_width else len(options.columns) or 1
        columns = [*map(Column, names)] or unnamed_columns(width, "x", options)
        reader = ColumnReader(columns, [name for name, kind in options.column_types if kind == "category"])
        reader.use(reader.follow(estimator, columns))
        for pipeline, step, inner in reader.after_users_code:
            at = next(at for at, (_, one) in enumerate(pipeline.steps) if one is step)
            respelling = (f"categories for {pipeline.steps[at][0]}", FunctionTransformer(partial(self._respell, inner)))
            pipeline.steps = [*pipeline.steps[:at], respelling, *pipeline.steps[at:]]
            self.inner_columns = [*self.inner_columns, *inner.values()]
        return columns

    def _choose_output(self, predict_fn: str) -> str:
        """The output for MLflow's `pyfunc_predict_fn`."""
        self._predict_fn = None
        if predict_fn == "predict":
            return self._first_output()
        if predict_fn == "score" or len(self._classes()) > 1 or not hasattr(self._last, predict_fn):
            raise LoadError(f"its pyfunc_predict_fn, {quote(predict_fn)}, doesn't give one answer for each row")
        if predict_fn == "predict_proba" and self._classes() and not _takes_params(self._last.predict_proba):
            return "probabilities"
        self._predict_fn = predict_fn
        return _OUTPUTS.get(predict_fn, predict_fn)

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        if not (classes := self._classes()):
            unknown = (self._first_output(), *["score"] * self._finds_outliers())
            return specs_of(answer, {}) if answer else tuple(TensorSpec(name, "float64", None) for name in unknown)
        if answer is None:
            answer = {"label": _plain(np.array([[*classes.values()][0][:1]], object)[0])}  # noqa: RUF015
            answer |= {
                name: np.empty((1, len(own))) for name, own in classes.items() if hasattr(self._last, "predict_proba")
            }
            if self._predict_fn:
                answer[_OUTPUTS.get(self._predict_fn, self._predict_fn)] = np.empty((1, len([*classes.values()][0])))  # noqa: RUF015
        classes |= {name: classes["probabilities"] for name in _OUTPUTS.values() if "probabilities" in classes}
        fitting = {
            name: own for name, own in classes.items() if name in answer and answer[name].shape[1:] == (len(own),)
        }
        return specs_of(answer, fitting)

    def _through(self, inputs: Values, marks: list[float]) -> Values:
        dated = [one for one in self._dated if one.name in inputs]
        answer: Values = {}
        for rows, dates in by_offset(dated, inputs) if dated else ():
            part = self._either_way(inputs | dates, [] if answer else marks)
            if answer and any(len(value) != len(rows) for value in part.values()):
                raise InvalidInputError("the model's answer is not by row, so its dates must have one UTC offset")
            for name, value in answer.items():
                value[rows] = part[name][rows]
            answer = answer or {name: value.copy() for name, value in part.items()}
        return answer or self._either_way(inputs, marks)

    def _either_way(self, inputs: Values, marks: list[float]) -> Values:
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

    def _find_a_form(self) -> Values:
        """Takes the first form in which made-up rows run, and gives those rows."""
        forms, errors, errors_if_empty = [*self._forms()], list[BaseException](), list[BaseException]()
        for rows in (1, _VARIED_ROWS, 0):
            for form in forms:
                self._take(form)
                try:
                    self._through(example := self.made_up(rows), [])
                except InvalidInputError as error:
                    (errors if rows else errors_if_empty).append(error.__cause__ or error)
                else:
                    if rows and not self._reads_the_header():
                        return example
        self._take(forms[0])
        all_failed = len(errors) == 2 * len(forms)
        if all_failed and (
            fault := fault_for_any_input(errors, errors_if_empty * (len(errors_if_empty) == len(forms)))
        ):
            raise LoadError(f"it fails on every input, with {fault}")
        return self.made_up()

    def _forms(self) -> Iterator[_Form]:
        """Nothing says what a user's own step takes, or that a step such as KMeans was fitted on float32."""
        dtypes = {one.name: one.dtype for one in self.columns}
        numbers = [one for one in self.columns if one.dtype == "float64" and not one.categories]
        guessed = [one.name for one in numbers if one.is_guessed and not one.is_unused]
        yield _Form(dtypes)
        if numbers:
            yield _Form(dtypes | {one.name: "float32" for one in numbers})
        for dtype in ("string", "datetime") if guessed and self._is_named else ():
            for names in (*([name] for name in guessed[:_MOST_GUESSES]), guessed):
                yield _Form(dtypes | dict.fromkeys(names, dtype))
        if len(dtypes) == 1 and not self._has_width and (guessed or "string" in dtypes.values()):
            yield _Form(dict.fromkeys(dtypes, "string"), "array")
            yield _Form(dict.fromkeys(dtypes, "string"), "series")

    def _take(self, form: _Form) -> None:
        for column in self.columns:
            column.dtype = form.dtypes[column.name]
        self._flat, self._dated = form.flat, [one for one in self.columns if one.dtype == "datetime"]
        dtypes = {*form.dtypes.values()}
        if dtypes == {"string"} and len(self.columns) == 1 and not self._has_width and not self._is_named:
            self._flat = form.flat or "array"
        # No one array holds several types.
        if self._is_named or len(dtypes) > 1 or self._dated or (self._flat and self._is_given_names):
            self.matrix = None
        else:
            shape = (-1,) if self._flat else (-1, len(self.columns) if self._has_width else -1)
            self.matrix = TensorSpec(MATRIX, dtypes.pop(), shape, nullable=True)

    def _reads_the_header(self) -> bool:
        """Looping over a table gives its columns' names, so a vectorizer finds one text in it."""
        if self._flat or self._has_width or len(self.columns) > 1:
            return False
        try:
            return len(self._through(self.made_up(2), [])[self._first_output()]) == 1
        except InvalidInputError:
            return False

    def _table(self, inputs: Values) -> Any:
        if self._dict_keys:
            cells = zip(*(inputs[column.name].tolist() for column in self.columns), strict=True)
            return [dict(zip(self._dict_keys, row, strict=True)) for row in cells]
        if self.matrix or self._flat:
            array = inputs[MATRIX if self.matrix else self.columns[0].name]
            array = np.where(pd.isna(array), self.columns[0].missing, array) if array.dtype.hasobject else array
            return pd.Series(array, dtype=object) if self._flat == "series" else array
        for column in (one for one in self._dated if one.is_categorical):
            dates = inputs[column.name]
            self.count_unseen(column, dates.notna() & ~dates.isin([*map(pd.Timestamp, column.categories)]))
        rows = len(next(iter(inputs.values())))
        table = pd.DataFrame({one.name: _series(one, inputs.get(one.name), rows) for one in self.columns}, copy=False)
        return table if self._is_named else table.to_numpy()

    def _respell(self, columns: Mapping[int, Column], made: Any) -> Any:
        """A step between a user's own and the next."""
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
                table.isetitem(at, _series(column, values, len(values)) if column.is_coded else values)
            else:
                table[:, at] = values
        return table if is_changed else made

    def _answer(self, table: Any) -> Values:
        last, name = self._last, self._first_output()
        answer = {name: _plain(last.transform(table) if name == "output" else last.predict(table))}
        if name == "label" and hasattr(last, "predict_proba"):
            given = last.predict_proba(table)
            tables = given if isinstance(given, list) else [given]
            answer |= zip(_probability_names(given), map(_plain, tables), strict=True)
        if self._finds_outliers():
            answer["score"] = _plain(last.decision_function(table))
        if self._predict_fn:
            function = getattr(last, self._predict_fn)
            params = {"params": dict(self.params)} if _takes_params(function) else {}
            answer[_OUTPUTS.get(self._predict_fn, self._predict_fn)] = _plain(function(table, **params))
        return answer

    def _finds_outliers(self) -> bool:
        return hasattr(self._last, "decision_function") and self._first_output() == "prediction"

    def _first_output(self) -> str:
        return "output" if not hasattr(self._last, "predict") else "label" if self._classes() else "prediction"

    def _classes(self) -> dict[str, list[Any]]:
        if (classes := getattr(self._last, "classes_", None)) is None:
            return {}
        each = classes if isinstance(classes, list) and np.ndim(classes[0]) else [classes]
        names = _probability_names(classes if each is classes else None)
        return {name: np.asarray(own).tolist() for name, own in zip(names, each, strict=True)}


def _steps_of(estimator: Any) -> list[tuple[str, Any]]:
    steps = estimator.steps if type(estimator) is Pipeline else []
    return [one for one in steps if one[1] not in (None, "passthrough")] or [("estimator", estimator)]


def _takes_params(function: Any) -> bool:
    """MLflow gives them only to an argument of that name, and not to `**params`."""
    argument = inspect.signature(function).parameters.get("params")
    return argument is not None and argument.kind is not argument.VAR_KEYWORD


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
        names = [{one.replace(" ", "_"): one for one in options.declared_columns()}.get(name, name) for name in names]
    typed = [] if hasattr(first, "n_features_in_") else [name for name, _ in options.column_types]
    return names or signed or (list(options.columns or typed) if typed else [])


def _series(column: Column, values: Array | None, rows: int) -> Any:
    if values is None:
        return np.full(rows, np.nan)
    if column.dtype == "datetime":
        return values
    if column.categories and type(column.categories[0]) is bool:
        values, given = values.astype(object), values
        values[given == 1], values[given == 0], values[pd.isna(given)] = True, False, column.missing
    elif column.as_objects and values.dtype.kind == "f":
        values = np.where(np.isnan(values), column.missing, values.astype(object))
    if column.is_coded:
        known = pd.Index(column.categories)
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
