"""A model of trees that takes numbers, and categories as their codes."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np

from modelpool.runtime.engines.contract import Batching, LoadOptions
from modelpool.runtime.engines.tabular.table_model import (
    MATRIX,
    Column,
    TableModel,
    declare_types,
    is_missing,
    specs_of,
)
from modelpool.runtime.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.specs import Array, TensorSpec, Values


class BoosterModel(TableModel):
    batching = Batching(True, "a booster treats each row by itself")

    def __init__(
        self,
        columns: list[Column],
        is_named: bool,
        predict: Callable[[Array], Array],
        classifies: bool,
        is_multilabel: bool,
        refuses_unseen: bool,
        options: LoadOptions,
    ) -> None:
        declare_types(columns, options)
        as_matrix = not is_named and not any(column.is_coded for column in columns)
        matrix = TensorSpec(MATRIX, "float64", (-1, len(columns)), nullable=True) if as_matrix else None
        stages = [("Columns", "columns", self._matrix), ("Booster", "trees", lambda rows: self._read(predict(rows)))]
        super().__init__(columns, matrix, stages)
        self._classifies, self._is_multilabel, self._refuses_unseen = classifies, is_multilabel, refuses_unseen
        self._codes = {one.name: {name: code for code, name in enumerate(one.categories)} for one in columns}
        gives_probabilities = options.mlflow is not None and options.mlflow.is_booster
        self.describe(("probabilities" if gives_probabilities else "label") if classifies else "prediction")

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        if answer is None:
            raise LoadError("it can't predict a made-up row, so it may be damaged; save it again")
        has_classes = self._classifies and not self._is_multilabel
        return specs_of(answer, {"probabilities": range(answer["probabilities"].shape[1])} if has_classes else {})

    def _matrix(self, inputs: Values) -> Array:
        if self.matrix:
            return np.asarray(inputs[MATRIX])
        parts = [self._coded(one, inputs[one.name]) if one.is_coded else inputs[one.name] for one in self.columns]
        return np.stack(parts, 1, dtype=np.float64)

    def _coded(self, column: Column, values: Array) -> Array:
        cells: Sequence[object] = values.tolist()
        codes = np.fromiter(map(self._codes[column.name].get, cells, repeat(math.nan)), np.float64, len(cells))
        for row in np.flatnonzero(np.isnan(codes)).tolist() if self._refuses_unseen else ():
            if not is_missing(cells[row]):
                raise InvalidInputError(f"row {row}, column {quote(column.name)}: unknown category {quote(cells[row])}")
        return codes

    def _read(self, scores: Array) -> Values:
        if not self._classifies:
            return {"prediction": scores}
        if self._is_multilabel:
            return {"label": (scores > 0.5).astype(np.int64), "probabilities": scores}
        scores = np.stack([1 - scores, scores], 1) if scores.ndim == 1 else scores
        return {"label": scores.argmax(1), "probabilities": scores}
