"""Runs an MLflow `python_function` model, with MLflow itself."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.utils import proto_json_utils

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, DTYPES, PARAMS, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.core.values import only_asked
from modelpool.runtime.engines.contract import Batching, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.mlflow import BODY, PREDICTIONS
from modelpool.runtime.engines.python.results import as_outputs, specs_of
from modelpool.runtime.engines.tabular.column import Column, declare_types
from modelpool.runtime.engines.tabular.table_model import MATRIX

_COLUMN_TYPES = {"float64", "float32", "int64", "int32", "bool", "string", "datetime"}
_FRAMES = {"dataframe_split": "split", "dataframe_records": "records"}


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    sys.dont_write_bytecode = True  # the folder is a copy that others share
    with phases("prepare"), loading("MLflow"):
        # Its warnings are about the requirements, and it can't read every such file that we can.
        return _Pyfunc(mlflow.pyfunc.load_model(str(source.parent), suppress_warnings=True), options)


class _Pyfunc(WorkerModel):
    """It takes columns or tensors if its signature has only those, and otherwise MLflow's own body."""

    batching = Batching(False, "it is your own code, which sees one request at a time", can_be_forced=False)
    keeps_no_state = may_wait = True

    def __init__(self, model: Any, options: LoadOptions) -> None:
        assert options.mlflow is not None
        self._model, self._described = model, options.mlflow
        self._schema, signed = model.metadata.get_input_schema(), options.mlflow.inputs
        types = options.mlflow.column_types if signed else dict(options.column_types)
        are_plain = not signed or (len(types) == len(signed) and {*types.values()} <= _COLUMN_TYPES)
        self._columns = [*map(Column, types)] if are_plain else []
        if self._columns:
            declare_types(self._columns, options)
        self._tensors = [*map(_tensor_spec, signed)] if all(one["type"] == "tensor" for one in signed) else []
        inputs = [one.spec() for one in self._columns] or self._tensors or [TensorSpec(BODY, "string", (), kind="json")]
        outputs: tuple[TensorSpec, ...] = ()
        if example := {one.name: one.example() for one in self._columns} or _zeros(self._tensors):
            with suppress(InvalidInputError):
                outputs, self.example = specs_of(self.run(DEFAULT_METHOD, example, ())), example
        method = MethodSpec(DEFAULT_METHOD, (*inputs,), outputs, is_open_ended=True, params=(*options.mlflow.params,))
        self.methods, self.properties = {DEFAULT_METHOD: method}, {"predicts": PREDICTIONS}

    def plan(self, method: str) -> list[Operator]:
        return [Operator("Python", "predict", preferred_compute_unit="cpu")]

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        started, answer = perf_counter(), self.run(method, inputs, outputs)
        return answer, Profile.end_to_end(self.plan(method), [(perf_counter() - started) * 1e6])

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        inputs = dict(inputs)
        given = inputs.pop(PARAMS, {})
        checked = self._described.with_defaults(given)
        with running():
            # MLflow fills in the defaults. Before 2.6 it takes no params at all.
            params = {"params": {name: checked[name] for name in given}} if given else {}
            result = self._model.predict(self._as_mlflow_takes(inputs), **params)
            if list(outputs) == [PREDICTIONS]:
                return as_outputs({PREDICTIONS: _as_mlflow_replies(result)})
            return only_asked(as_outputs(_by_name(result)), outputs)

    def _as_mlflow_takes(self, inputs: Values) -> Any:
        if self._columns:
            return pd.DataFrame(
                {one.name: _series(one, inputs[one.name]) for one in self._columns if one.name in inputs}
            )
        if self._tensors:
            arrays = {name: one.astype(str) if one.dtype.hasobject else one.copy() for name, one in inputs.items()}
            return arrays if self._described.inputs[0].get("name") else arrays[MATRIX]
        body = inputs[BODY]
        body = json.loads(body[0]) if isinstance(body, list) and len(body) == 1 else body  # as tensors carry JSON
        if not isinstance(body, dict) or len(body) != 1 or not body.keys() <= {*_FRAMES, "inputs", "instances"}:
            raise InvalidInputError(
                f"{quote(BODY)} must be an object with one of {quote([*_FRAMES, 'inputs', 'instances'])}, as in MLflow"
            )
        ((form, content),) = body.items()
        if form in _FRAMES:
            return proto_json_utils.dataframe_from_parsed_json(content, _FRAMES[form], self._schema)
        if getattr(self._model.metadata, "_is_signature_from_type_hint", bool)():
            return content
        return proto_json_utils.parse_tf_serving_input(body, schema=self._schema)


def _tensor_spec(signed: dict[str, Any]) -> TensorSpec:
    dtype, shape = signed["tensor-spec"]["dtype"], tuple(signed["tensor-spec"]["shape"])
    return TensorSpec(signed.get("name") or MATRIX, dtype if dtype in DTYPES else "string", shape)


def _zeros(specs: Sequence[TensorSpec]) -> Values:
    return {
        one.name: np.full([*map(abs, one.shape or ())], "text" if one.dtype == "string" else 0, one.numpy_dtype)
        for one in specs
    }


def _series(column: Column, values: Any) -> Any:
    if column.dtype == "datetime":
        return pd.Series([*map(pd.Timestamp, values)]).dt.tz_localize(None).astype("datetime64[ns]")
    values = column.narrowed(values)
    return pd.Series(values.tolist() if values.dtype.hasobject else values, copy=True)  # text gets pandas' own type


def _as_mlflow_replies(result: Any) -> Any:
    return pd.DataFrame(result).to_dict("records") if isinstance(result, pd.DataFrame | pd.Series) else result


def _by_name(result: Any) -> dict[str, Any]:
    if isinstance(result, pd.DataFrame):
        return {str(name): column.to_numpy() for name, column in result.items()}
    return {str(name): value for name, value in result.items()} if isinstance(result, dict) else {"prediction": result}
