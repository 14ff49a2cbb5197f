"""What a fitted estimator's parts say: each column's type, and whether every row is treated by itself."""

import functools
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime.engines.tabular.table_model import Column

Fed: TypeAlias = Sequence[Column | None]
"""What a step is given, by position: a request's own column, or None for one that an earlier step has made."""

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_THEIR_DATA = ("builtins", "collections", "ctypes", "numpy", "pandas", "pyarrow", "scipy")
# They draw at random, or iterate until all the rows together have settled.
_NOT_ROW_WISE = ("DummyClassifier", "IterativeImputer", "LatentDirichletAllocation", "MiniBatchNMF", "NMF")
_INNER = ("best_estimator_", "regressor_", "estimators_", "calibrated_classifiers_", "estimator_", "estimator")


def parts_of(estimator: Any) -> Iterator[Any]:
    """Every object that it holds."""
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
    if (
        isinstance(part, FunctionType | MethodType | BuiltinFunctionType)
        or type(part).__name__ == "_ArrayFunctionDispatcher"
    ):
        return None if _package(part) in _LIBRARIES else str(part.__name__)
    is_known = _package(part) in (*_LIBRARIES, *_THEIR_DATA, "functools") and type(part).__name__ not in _NOT_ROW_WISE
    return None if is_known else type(part).__name__


class ColumnReader:
    """Follows the columns from step to step, until each meets a step that shows its type."""

    def __init__(self, columns: Sequence[Column], marked: Sequence[str]) -> None:
        self._by_name, self._marked = {column.name: column for column in columns}, marked
        for column in columns:
            column.is_guessed = column.is_unused = True

    def follow(self, step: Any, fed: Fed | None) -> Fed | None:
        """What the next step is given. None stands for what a user's own step has made, which may have kept names."""
        if step is None or step == "passthrough" or (type(step) is FunctionTransformer and step.func is None):
            return fed
        if fed is None and hasattr(step, "feature_names_in_"):
            fed = [self._by_name.get(name) for name in step.feature_names_in_]
        if isinstance(step, Pipeline):
            for _, one in step.steps:
                fed = self.follow(one, fed)
            return fed
        if isinstance(step, ColumnTransformer):
            return fed and self._split(step, fed)
        if inner := _inner_estimators(step):
            for one in inner:
                self.use(self.follow(one, fed))
            return []
        self.use(fed)
        if _package(step) not in _LIBRARIES or (
            type(step) is FunctionTransformer and not isinstance(step.func, np.ufunc)
        ):
            return None
        return self._read_types(step, fed) if fed else fed

    def use(self, fed: Fed | None) -> None:
        for column in filter(None, fed or ()):
            column.is_unused = False

    def _split(self, step: Any, fed: Fed) -> Fed:
        made: list[Column | None] = []
        for name, one, _ in step.transformers_:
            if one != "drop" and (picked := [fed[at] for at in step._transformer_to_input_indices[name]]):
                passed, width = (
                    self.follow(one, picked) or [],
                    step.output_indices_[name].stop - step.output_indices_[name].start,
                )
                made += [*passed, *[None] * width][:width]
        return made

    def _read_types(self, step: Any, fed: Fed) -> Fed:
        found = [Column("") for _ in fed]
        if isinstance(step, SimpleImputer):
            for column, fill in zip(fed, step.statistics_, strict=False):
                if column:
                    column.missing = None if step.missing_values is None else column.missing
                    column.take_categories([fill] if step.statistics_.dtype.hasobject else [])
                    column.categories, column.is_guessed = [], step.statistics_.dtype.hasobject
            return fed
        if hasattr(step, "categories_"):
            for column, categories in zip(found, step.categories_, strict=False):
                column.take_categories(categories.tolist())
                column.missing = None if None in categories.tolist() else column.missing
        elif hasattr(step, "build_analyzer"):
            found[0].dtype = "string"
        elif hasattr(step, "get_booster"):
            from modelpool.runtime.engines.tabular.xgboost_engine import columns_of

            found = columns_of(step.get_booster())
        elif hasattr(step, "booster_"):
            from modelpool.runtime.engines.tabular import lightgbm_engine

            found = lightgbm_engine.columns_of(step.booster_, self._by_name, self._marked)
        for column, like in zip(fed, found, strict=False):
            if column and column.is_guessed:
                column.dtype, column.categories, column.is_coded = like.dtype, like.categories, like.is_coded
                column.missing, column.is_guessed = like.missing and column.missing, False
        return []


def _inner_estimators(step: Any) -> list[Any]:
    """Those that are given its own input."""
    if isinstance(step, FeatureUnion):
        return [one for _, one in step.transformer_list if one != "drop"]
    if _package(step) != "sklearn" or hasattr(step, "estimators_features_") or hasattr(step, "support_"):
        return []
    own = getattr(step, "__dict__", {})
    if own.get("_preprocessor") is not None:  # histogram boosting encodes its own categories
        return [own["_preprocessor"]]
    inner: Any = next((own[name] for name in _INNER if own.get(name) is not None), [])
    return [one for one in (inner[:8] if isinstance(inner, list) else [inner]) if hasattr(one, "__dict__")]


def _package(part: Any) -> str:
    owner = part if isinstance(part, FunctionType | MethodType | BuiltinFunctionType) else type(part)
    return (getattr(owner, "__module__", None) or "").partition(".")[0]
