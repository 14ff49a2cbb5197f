"""Runs CatBoost's `.cbm` files."""

import json
import re
from pathlib import Path
from typing import Any

import catboost
import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import TensorSpec, Values
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.tabular.column import Column, declare_types, unnamed_columns
from modelpool.runtime.engines.tabular.table_model import MATRIX, Inputs, TableModel, specs_of

_MULTILABEL = ("MultiLogloss", "MultiCrossEntropy")
_CLASSIFYING = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll", *_MULTILABEL)


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with phases("prepare"), loading("CatBoost"):
        return _CatBoostModel(source, options)


class _CatBoostModel(TableModel):
    batching = Batching(True, "a booster treats each row by itself")

    def __init__(self, source: Path, options: LoadOptions) -> None:
        bare = catboost.CatBoost().load_model(str(source))
        if bare.get_embedding_feature_indices():
            raise LoadError("it has embedding features, which a table's columns can't hold; call it from a handler")
        loss = json.loads(dict(bare.get_metadata()).get("params", "{}")).get("loss_function", {}).get("type")
        self._classifies, self._is_multilabel = loss in _CLASSIFYING or len(bare.classes_) > 0, loss in _MULTILABEL
        # Each class has its own default for `predict`, such as the exponent for a Poisson regressor.
        is_regressor = catboost.CatBoost._is_regression_objective(loss)
        kind = catboost.CatBoostRegressor if is_regressor else catboost.CatBoost
        self._model = (catboost.CatBoostClassifier if self._classifies else kind)().load_model(str(source))
        self._threads, names = options.threads, bare.feature_names_
        is_named = names != [str(at) for at in range(len(names))]
        columns = [*map(Column, names)] if is_named else unnamed_columns(len(names), "", options)
        self._texts = {*bare.get_cat_feature_indices(), *bare.get_text_feature_indices()}
        for at in self._texts:
            columns[at].dtype = "string"
        declare_types(columns, options)
        for at in bare.get_cat_feature_indices():
            columns[at].is_untyped = not columns[at].is_stated
        matrix = None if is_named or self._texts else TensorSpec(MATRIX, "float64", (-1, len(names)), nullable=True)
        super().__init__(
            Inputs(columns, matrix), [("Columns", "columns", self._table), ("CatBoost", "trees", self._answer)], options
        )
        self.describe("label" if self._classifies else "prediction", self.inputs.made_up())

    def outputs(self, answer: Values | None) -> tuple[TensorSpec, ...]:
        if answer is None:
            raise LoadError("it can't predict a made-up row, so it may be damaged; save it again")
        has_classes = self._classifies and not self._is_multilabel
        return specs_of(answer, {"probabilities": self._model.classes_.tolist() or [0, 1]} if has_classes else {})

    def _table(self, inputs: Values) -> Any:
        if self.inputs.matrix:
            return inputs[MATRIX]
        table = np.empty((len(next(iter(inputs.values()))), len(self.inputs.columns)), object if self._texts else float)
        for at, column in enumerate(self.inputs.columns):
            table[:, at] = _as_texts(column, inputs[column.name]) if at in self._texts else inputs[column.name]
        self._check_spellings(table)
        return table

    def _check_spellings(self, table: Any) -> None:
        """A CSV's "True" or "3.0" may have been text in training, or a boolean or a number."""
        for at, column in enumerate(self.inputs.columns):
            if column.is_untyped and (meant := [*map(_as_a_number, table[:, at])]) != table[:, at].tolist():
                (other := table.copy())[:, at] = meant
                raw = (self._model.predict(one, "RawFormulaVal", thread_count=self._threads) for one in (table, other))
                if not np.array_equal(*raw):
                    raise InvalidInputError(
                        f"the answer depends on whether {quote(column.name)} was text in training; state its type in "
                        f'the settings file, as in column_types = {{ {quote(column.name)} = "bool" }}, '
                        'or "int64" or "string"'
                    )

    def _answer(self, table: Any) -> Values:
        result = self._model.predict(table, thread_count=self._threads)
        if not self._classifies:
            return {"prediction": result}
        label = result if self._is_multilabel else np.array(result.ravel().tolist())
        probabilities = self._model.predict_proba(table, thread_count=self._threads)
        return {"label": label.astype(object) if label.dtype.kind == "U" else label, "probabilities": probabilities}


def _as_texts(column: Column, values: Any) -> list[str]:
    """CatBoost keeps only a hash of each category's text. That of an integer is its digits, and of a boolean 0 or 1."""
    texts = values.tolist()
    for row, value in enumerate(texts):
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer() and abs(value) < 2**53):
            texts[row] = int(value)
        elif not isinstance(value, str | int):
            raise column.invalid(row, "CatBoost takes text or a whole number here, and no missing value")
    return [*map(str, texts)]


def _as_a_number(text: str) -> str:
    return {"true": "1", "false": "0"}.get(text.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", text)
