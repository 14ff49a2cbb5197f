"""What a fitted estimator's parts say: each column's type, and whether every row is treated by itself."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime.core.specs import Array
from modelpool.runtime.engines.tabular.column import Column, is_missing

Fed: TypeAlias = Sequence[Column | None]
"""What a step is given, by position: a request's own column, or None for one that an earlier step has made."""

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_THEIR_DATA = ("builtins", "collections", "ctypes", "numpy", "pandas", "pyarrow", "scipy")
# They draw at random, or iterate until all the rows together have settled.
_NOT_ROW_WISE = ("DummyClassifier", "IterativeImputer", "LatentDirichletAllocation", "MiniBatchNMF", "NMF")
_NO_CATEGORY = "\uffff"
# Where an estimator keeps those that it passes its input to. `_preprocessor` is histogram boosting's encoder.
_INNER = ("_preprocessor", "regressor_", "estimators_", "calibrated_classifiers_", "estimator_", "estimator")


def parts_of(estimator: Any) -> Iterator[Any]:
    """Every object that the estimator holds, without looking inside users' own."""
    waiting, seen = [estimator], {}
    while waiting:
        if id(part := waiting.pop()) in seen or isinstance(part, str | int | float | type | ModuleType | np.generic):
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, dict):
            waiting += part.values()
        elif isinstance(part, list | tuple) or (isinstance(part, np.ndarray) and part.dtype.hasobject):
            waiting += part.flat if isinstance(part, np.ndarray) else part
        elif isinstance(part, functools.partial):
            waiting.append(part.func)
        elif _package(part) in _LIBRARIES and not isinstance(part, FunctionType):
            waiting += getattr(part, "__dict__", {}).values()


def crosses_rows(part: Any) -> str | None:
    """The part's name, if it may look across rows."""
    if type(part) is FunctionTransformer and getattr(part.func, "__module__", "").startswith("sklearn.preprocessing"):
        return str(part.func.__name__)
    if (
        isinstance(part, FunctionType | MethodType | BuiltinFunctionType)
        or type(part).__name__ == "_ArrayFunctionDispatcher"
    ):
        return None if _package(part) in _LIBRARIES else str(part.__name__)
    is_known = _package(part) in (*_LIBRARIES, *_THEIR_DATA, "functools") and type(part).__name__ not in _NOT_ROW_WISE
    return None if is_known else type(part).__name__


def steps_of(estimator: Any) -> list[tuple[str, Any]]:
    steps = estimator.steps if type(estimator) is Pipeline else []
    return [one for one in steps if one[1] not in (None, "passthrough")] or [("estimator", estimator)]


def first_step(estimator: Any) -> Any:
    if isinstance(estimator, Pipeline):
        return first_step(next(one for _, one in estimator.steps if one not in (None, "passthrough")))
    return first_step(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator


def columns_of_dicts(vectorizer: Any, declared: Collection[str]) -> dict[Any, Column]:
    """A DictVectorizer's columns, by their keys. It calls a number's feature "age", and a text's "plan=basic".

    So "age>=18" may be a number's key too. Both keys set the same feature, and both get a column.
    """
    columns: dict[Any, Column] = {}
    parts = {one: _key_and_text(one, vectorizer.separator, declared) for one in vectorizer.feature_names_}
    counts = Counter(key for key, _ in parts.values())
    for feature, (key, text) in parts.items():
        column = columns.setdefault(key, Column(str(key), is_optional=True, if_absent=0))
        if text is not None:
            column.dtype, column.if_absent, column.aliases = "string", _NO_CATEGORY, {_NO_CATEGORY: _NO_CATEGORY}
            column.categories.append(text)
            if key not in declared and (counts[key] == 1 or key.endswith(("<", ">", "!")) or text.startswith("=")):
                columns[feature] = Column(feature, is_optional=True, if_absent=0)
    return columns


def _key_and_text(feature: Any, separator: str, declared: Collection[str]) -> tuple[Any, str | None]:
    if not isinstance(feature, str) or separator not in feature or feature in declared:
        return feature, None
    key = next((one for one in declared if feature.startswith(one + separator)), feature.partition(separator)[0])
    return key, feature.removeprefix(key + separator)


class ColumnReader:
    """Follows the columns from step to step, until each meets a step that shows its type.

    A column counts as unused only if column transformers alone lie between the request and where it is dropped.
    """

    def __init__(self, columns: Sequence[Column], marked: Sequence[str]) -> None:
        self._by_name, self._marked = {column.name: column for column in columns}, marked
        self._typed: set[str] = set()
        self._is_past_users_code = False
        self.after_users_code: list[tuple[Any, Any, dict[int, Column]]] = []
        """For each step that follows a user's own: its pipeline, the step, and its categorical columns by position."""
        for column in columns:
            column.is_guessed = column.is_unused = True

    def follow(self, step: Any, fed: Fed | None) -> Fed | None:
        """Returns the columns that the next step is given, or None after a user's own step, which hides them."""
        if step is None or step == "passthrough" or (type(step) is FunctionTransformer and step.func is None):
            return fed
        if isinstance(step, Pipeline):
            was_past = self._is_past_users_code
            for at, (_, one) in enumerate(step.steps):
                if fed is None:
                    self._read_afresh(step, at)
                fed = self.follow(one, fed)
            self._is_past_users_code = self._is_past_users_code if fed else was_past
            return fed
        if fed is None and isinstance(step, DictVectorizer):
            for like in columns_of_dicts(step, self._by_name).values():
                if (column := self._by_name.get(like.name)) and column.name not in self._typed:
                    column.dtype = like.dtype
        if fed is None and hasattr(step, "feature_names_in_"):
            fed, self._is_past_users_code = [self._by_name.get(name) for name in step.feature_names_in_], True
        if isinstance(step, ColumnTransformer):
            return fed and self._split(step, fed)
        if _package(step) == "sklearn" and hasattr(step, "best_estimator_"):
            return self.follow(step.best_estimator_, fed)
        self.use(fed)
        if fed and hasattr(step, "_bin_mapper"):
            self._read_bins(step, fed)
        if inner := _inner_estimators(step):
            for one, picked in inner if fed else ():
                if fed and any(column and (column.categories or column.name not in self._typed) for column in fed):
                    self.follow(one, fed if picked is None else _pick(fed, picked))
            return []
        if _package(step) not in _LIBRARIES or (type(step) is FunctionTransformer and crosses_rows(step.func)):
            return None
        return self._read_types(step, fed) if fed else fed

    def use(self, fed: Fed | None) -> None:
        for column in filter(None, fed or ()):
            column.is_unused = False

    def _read_afresh(self, pipeline: Any, at: int) -> None:
        """Finds the categories of a step that follows a user's own. They apply to that one's output only."""
        step = pipeline.steps[at][1]
        names = [*getattr(step, "feature_names_in_", ())]
        if not names and any(hasattr(part, "categories_") for part in parts_of(step)):
            names = [f"x{place}" for place in range(getattr(step, "n_features_in_", 0))]
        if columns := [*map(Column, names)]:
            ColumnReader(columns, self._marked).follow(pipeline[at:], columns)
        if found := {place: one for place, one in enumerate(columns) if one.is_categorical and one.dtype != "datetime"}:
            self.after_users_code.append((pipeline, step, found))

    def _split(self, step: Any, fed: Fed) -> Fed:
        made: list[Column | None] = []
        for name, one, _ in step.transformers_:
            if one != "drop" and (picked := _pick(fed, step._transformer_to_input_indices[name])):
                self.use(picked)
                width = step.output_indices_[name].stop - step.output_indices_[name].start
                made += [*(self.follow(one, picked) or []), *[None] * width][:width]
        return made

    def _read_bins(self, step: Any, fed: Fed) -> None:
        """Histogram boosting widens float32, and a value that isn't rounded first may fall in the next bin."""
        bins = step._bin_mapper
        numbers = fed if step.is_categorical_ is None else compress(fed, ~step.is_categorical_)
        for column, edges in zip(numbers, compress(bins.bin_thresholds_, bins.is_categorical_ == 0), strict=False):
            if column and column.name not in self._typed and _lie_between_float32(edges):
                self._typed.add(column.name)
                column.dtype, column.is_guessed = "float32", self._is_past_users_code

    def _read_types(self, step: Any, fed: Fed) -> Fed:
        if isinstance(step, SimpleImputer):
            filled = [(one, fill) for one, fill in zip(fed, step.statistics_, strict=False) if not is_missing(fill)]
            for column, fill in filled:
                if column and column.name not in self._typed:
                    column.missing = None if step.missing_values is None else column.missing
                    column.dtype = "string" if isinstance(fill, str) else column.dtype
                    column.is_guessed, column.knows_missing = self._is_past_users_code, fill != ""
                    if isinstance(marker := step.missing_values, str | int | float) and not is_missing(marker):
                        column.aliases[marker] = marker
            return [column for column, _ in filled]  # it drops a column that it never saw a value of
        for column, like in zip(fed, self._columns_of(step, len(fed)), strict=False):
            if self._is_past_users_code and like.dtype == "string" and like.originals:
                continue  # the user's step cut numbers into these intervals
            if column and column.name not in self._typed:
                self._typed.add(column.name)
                column.originals, column.knows_missing = like.originals, like.knows_missing or column.knows_missing
                column.dtype, column.categories, column.is_coded = like.dtype, like.categories, like.is_coded
                column.missing, column.as_objects = like.missing and column.missing, like.as_objects
                column.cut_names, column.refuses_unseen = like.cut_names, like.refuses_unseen
                column.is_guessed = column.is_past_users_code = self._is_past_users_code
                column.aliases, column.takes_codes = column.aliases | like.aliases, like.takes_codes
            elif column and not self._is_past_users_code and like.categories:  # another step reads it too
                column.categories = column.categories or like.categories
                column.aliases |= {one: one for one in like.categories}
        return []

    def _columns_of(self, step: Any, count: int) -> list[Column]:
        if hasattr(step, "get_booster"):
            from modelpool.runtime.engines.tabular import xgboost_engine

            return xgboost_engine.columns_of(step.get_booster())
        if hasattr(step, "booster_"):
            from modelpool.runtime.engines.tabular import lightgbm_engine

            return lightgbm_engine.columns_of(step.booster_, self._by_name, self._marked)
        if hasattr(step, "build_analyzer"):
            return [Column("", "string")]
        dtype = "float32" if _was_fitted_on_float32(step) else "float64"
        columns = [] if isinstance(step, MissingIndicator) else [Column("", dtype) for _ in range(count)]
        for column, known in zip(columns, getattr(step, "categories_", ()), strict=False):
            column.take_categories((known.astype("M8[us]") if known.dtype.kind == "M" else known).tolist())
            column.missing, column.as_objects = None if None in known.tolist() else np.nan, known.dtype.hasobject
        return columns


def _was_fitted_on_float32(step: Any) -> bool:
    fitted = (value for name, value in getattr(step, "__dict__", {}).items() if name.endswith("_"))
    return any(isinstance(value, np.ndarray) and value.dtype == np.float32 for value in fitted)


def _lie_between_float32(edges: Array) -> bool:
    """The mean of two float32 values ends in many zero bits. So do whole numbers and halves, which show nothing."""
    edges = edges[np.isfinite(edges)]
    short = edges[edges.view(np.uint64) % 2**24 == 0]
    return 2 * len(short) > len(edges) and bool((short % 2**-6).any())


def _pick(fed: Fed, positions: Sequence[int]) -> Fed:
    return [fed[at] if at < len(fed) else None for at in positions]


def _inner_estimators(step: Any) -> list[tuple[Any, Sequence[int] | None]]:
    """The estimators that a step passes its input to, each with the positions of its columns, or None for all."""
    if isinstance(step, FeatureUnion):
        return [(one, None) for _, one in step.transformer_list if one != "drop"]
    if _package(step) != "sklearn" or hasattr(step, "support_"):
        return []
    own = getattr(step, "__dict__", {})
    inner: Any = next((own[name] for name in _INNER if own.get(name) is not None), [])
    every = [one for one in (inner if isinstance(inner, list) else [inner]) if hasattr(one, "__dict__")]
    return [*zip(every, own.get("estimators_features_", [None] * len(every)), strict=False)]


def _package(part: Any) -> str:
    owner = part if isinstance(part, FunctionType | MethodType | BuiltinFunctionType) else type(part)
    return (getattr(owner, "__module__", None) or "").partition(".")[0]
