"""A model of trees that takes numbers, and categories as their codes."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.specs import Array, TensorSpec, Values
from modelpool.runtime.engines.contract import Batching, LoadOptions
from modelpool.runtime.engines.tabular.column import Column, declare_types
from modelpool.runtime.engines.tabular.table_model import MATRIX, Inputs, TableModel, specs_of

Predict: TypeAlias = Callable[[Array, Mapping[str, Any]], Values]
"""The outputs for a matrix and MLflow's params."""


class BoosterModel(TableModel):
    batching = Batching(True, "a booster treats each row by itself")

    def __init__(
        self,
        columns: list[Column],
        is_named: bool,
        predict: Predict,
        predicts: str,
        is_multilabel: bool,
        options: LoadOptions,
    ) -> None:
        declare_types(columns, options)
        as_matrix = not is_named and not any(column.is_coded for column in columns)
        matrix = TensorSpec(MATRIX, "float64", (-1, len(columns)), nullable=True) if as_matrix else None
        stages = [("Columns", "columns", self._matrix), ("Booster", "trees", lambda rows: predict(rows, self.params))]
        super().__init__(Inputs(columns, matrix), stages, options)
        self._is_multilabel = is_multilabel
        self._codes = {one.name: {name: code for code, name in enumerate(one.categories)} for one in columns}
        self.describe(predicts, self.inputs.made_up())

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        if answer is None:
            raise LoadError("it can't predict a made-up row, so it may be damaged; save it again")
        has_classes = "probabilities" in answer and not self._is_multilabel
        return specs_of(answer, {"probabilities": range(answer["probabilities"].shape[1])} if has_classes else {})

    def _matrix(self, inputs: Values) -> Array:
        if self.inputs.matrix:
            return np.asarray(inputs[MATRIX])
        return np.array([self._numbers(one, inputs[one.name]) for one in self.inputs.columns], np.float64).T

    def _numbers(self, column: Column, values: Array) -> Array:
        if not column.is_coded:
            return values
        cells: Sequence[object] = values.tolist()
        return np.fromiter(map(self._codes[column.name].get, cells, repeat(math.nan)), np.float64, len(cells))


def classified(scores: Array, label_each: bool = False) -> Values:
    """The label and the probabilities. A row with a single score has the probability of the second class."""
    if scores.ndim == 1:
        return {"label": (scores > 0.5).astype(np.int64), "probabilities": np.stack([1 - scores, scores], 1)}
    return {"label": (scores > 0.5).astype(np.int64) if label_each else scores.argmax(1), "probabilities": scores}
