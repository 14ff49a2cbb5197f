"""Builds what an estimator was fitted on, from a request's columns: a DataFrame, an array, texts or dicts."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
from sklearn.feature_extraction import DictVectorizer

from modelpool.runtime.core.specs import Array, TensorSpec, Values
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.tabular.column import Column, unnamed_columns
from modelpool.runtime.engines.tabular.sklearn_reading import columns_of_dicts, first_step, steps_of
from modelpool.runtime.engines.tabular.table_model import MATRIX, Inputs

Flat: TypeAlias = Literal["array", "series"] | None
"""How one column of texts is given to a step that would otherwise loop over a DataFrame's header."""


class EstimatorInputs(Inputs):
    def __init__(self, estimator: Any, options: LoadOptions) -> None:
        first = first_step(estimator)
        self.has_width = hasattr(first, "n_features_in_")
        self._settings_name_columns = bool(options.columns)
        takes_dicts = isinstance(first, DictVectorizer)
        self.dict_keys = columns_of_dicts(first, options.declared_columns()) if takes_dicts else {}
        columns = [*self.dict_keys.values()] or [*map(Column, _column_names(steps_of(estimator)[0][1], options))]
        self.is_named = bool(columns)
        self.flat: Flat = None
        width = first.n_features_in_ if self.has_width else len(options.columns) or 1
        super().__init__(columns or unnamed_columns(width, "x", options))

    def set_types(self, dtypes: Mapping[str, str], flat: Flat = None) -> None:
        for column in self.columns:
            column.dtype = dtypes[column.name]
        kinds = {*dtypes.values()}
        is_one_text = kinds == {"string"} and len(self.columns) == 1 and not self.has_width and not self.is_named
        self.flat = flat or ("array" if is_one_text else None)
        fits_one_array = len(kinds) == 1 and "datetime" not in kinds
        if self.is_named or not fits_one_array or (self.flat and self._settings_name_columns):
            self.matrix = None
        else:
            shape = (-1,) if self.flat else (-1, len(self.columns) if self.has_width else -1)
            self.matrix = TensorSpec(MATRIX, kinds.pop(), shape, nullable=True)

    def table(self, inputs: Values) -> Any:
        if self.dict_keys:
            cells = zip(*(inputs[column.name].tolist() for column in self.columns), strict=True)
            return [dict(zip(self.dict_keys, row, strict=True)) for row in cells]
        if self.matrix or self.flat:
            array = inputs[MATRIX if self.matrix else self.columns[0].name]
            array = np.where(pd.isna(array), self.columns[0].missing, array) if array.dtype.hasobject else array
            return pd.Series(array, dtype=object) if self.flat == "series" else array
        gaps = np.full(len(next(iter(inputs.values()))), np.nan)
        series = {one.name: as_series(one, inputs[one.name]) if one.name in inputs else gaps for one in self.columns}
        table = pd.DataFrame(series, copy=False)
        return table if self.is_named else table.to_numpy()


def _column_names(first: Any, options: LoadOptions) -> list[str]:
    names = [str(name) for name in getattr(first, "feature_names_in_", ())]
    if hasattr(first, "booster_"):
        names = first.booster_.feature_name()  # before 4.5 it has no `feature_names_in_`
        if names[:1] == ["Column_0"]:  # what LightGBM calls a column with no name
            return []
        with_spaces = {one.replace(" ", "_"): one for one in options.declared_columns()}
        names = [with_spaces.get(name, name) for name in names]
    signed = list(options.mlflow.column_types) if options.mlflow else []
    typed = [] if hasattr(first, "n_features_in_") else [name for name, _ in options.column_types]
    return names or signed or (list(options.columns or typed) if typed else [])


def as_series(column: Column, values: Array) -> Any:
    """One column in the pandas type that it had in training."""
    if isinstance(values, pd.DatetimeIndex):
        return values
    known = column.categories if column.originals is None else column.originals
    first = next(iter(known), None)
    if type(first) is bool and (column.is_categorical or column.is_coded):
        values, given = values.astype(object), values
        values[given == 1], values[given == 0], values[pd.isna(given)] = True, False, column.missing
        if not column.as_objects and np.isin(given, (0, 1)).all():
            values = values.astype(bool)
    elif isinstance(first, pd.Interval):
        intervals = dict(zip(column.categories, known, strict=True))
        values = np.fromiter((intervals.get(text, text) for text in values), object)
    elif column.as_objects and column.dtype != "string" and values.dtype.kind in "fi":
        values = np.where(pd.isna(values), column.missing, values.astype(object))
    if column.is_coded:
        known = pd.Index(known)
        unseen = pd.Index([*dict.fromkeys(values[~pd.isna(values) & ~pd.Index(values).isin(known)])])
        return pd.Categorical(values, known.append(unseen) if len(unseen) else known)
    if column.dtype == "string" and values.dtype.hasobject:
        return pd.Series(np.where(pd.isna(values), column.missing, values), dtype=object)
    return values
