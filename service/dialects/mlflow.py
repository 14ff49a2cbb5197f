"""`/invocations`, which SageMaker and MLflow both use. MLflow's bodies, and MLflow's folders, get MLflow's replies."""

from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, unknown
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.engines.mlflow import BODY, PREDICTIONS, SECOND_PROBABILITY
from modelpool.service.dialects.call import JSON_TYPE, Reply
from modelpool.service.dialects.v1 import V1Call
from modelpool.service.formats.json_inputs import are_records, as_table
from modelpool.service.formats.json_reader import ARRAYS, OBJECTS, JsonDocument, plain
from modelpool.service.formats.json_writer import dumps


class InvocationsCall(V1Call):
    _header_is_optional = True  # SageMaker's CSV has none

    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name != "params":
            super()._read_field(document, name, node)
        elif node is not None and (params := document.fields(node, '"params"')):
            self.options = {**self.options, "params": {name: plain(value) for name, value in params.items()}}

    def choose(self, model: ServableHandle) -> MethodSpec:
        method = super().choose(model)
        properties = _properties(model, method)
        self._takes_a_table, self._is_a_frame = "predicts" in properties, bool(self._file_type or self._frame)
        self._skips_unknown_columns = "mlflow_signature" in properties  # as MLflow does
        self._asks_for_mlflows_reply = properties.get("predicts") == PREDICTIONS and not (
            self.outputs or self.keep or self._accept or self._reply_type
        )
        if self._asks_for_mlflows_reply:
            self.outputs = [PREDICTIONS]
        for name in (name for name in self.options.get("params", ()) if name not in method.params):
            raise InvalidInputError(
                f'"params" are those of an MLflow signature: {unknown("param", name, method.params)}'
            )
        return method

    def read_inputs(self, method: MethodSpec) -> Values:
        if self._takes_a_table and BODY in method.inputs_by_name and method.inputs[0].kind == "json":
            return {BODY: self._as_mlflows_body()}
        if self._asks_for_mlflows_reply:
            inputs = self._read_as_mlflow(method)
            self.by_row = False  # its reply is whatever the model returns
            return inputs
        return self._read_as_mlflow(method)

    def _as_mlflows_body(self) -> dict[str, Any]:
        if self._document is None:
            raise InvalidInputError("the model's signature lists no plain columns, so send JSON, or add `column_types`")
        forms = dict([("inputs", self._inputs), ("instances", self._instances), *filter(None, [self._frame])])
        return {form: plain(node) for form, node in forms.items() if node is not None}

    def _read_as_mlflow(self, method: MethodSpec) -> Values:
        """MLflow makes a table of `inputs` that are records, or columns by name, or one row's values by name."""
        if (
            self._takes_a_table
            and method.table_columns
            and self._document
            and self._instances is None
            and not self._frame
        ):
            if are_records(self._inputs, method):
                self._inputs, self._instances = None, self._inputs
            elif isinstance(self._inputs, OBJECTS):
                fields = self._document.fields(self._inputs, '"inputs"')
                if any(name not in method.inputs_by_name or not isinstance(fields[name], ARRAYS) for name in fields):
                    return self._read_table(as_table(fields), method)
        return super().read_inputs(method)

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        properties = _properties(model, method)
        if self._accept or self._reply_type or not (self._is_a_frame or "mlflow_flavour" in properties):
            return super().write_reply(model, method, outputs, trace_id)
        reply: dict[str, Any] = {"trace_id": trace_id} if trace_id else {}
        if self._asks_for_mlflows_reply:
            reply["predictions"] = outputs[PREDICTIONS]
        elif (predicts := properties.get("predicts")) and not self.outputs and not self.keep:
            reply["predictions"] = (
                outputs["probabilities"][:, 1] if predicts == SECOND_PROBABILITY else outputs[predicts]
            )
        elif not (predicts or self._is_a_frame or self.keep):
            reply["predictions"] = outputs
        else:
            flat = {
                name: one.ravel() if getattr(one, "shape", ())[1:] == (1,) else one for name, one in outputs.items()
            }
            columns = self._with_kept(flat)
            reply["predictions"] = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [JSON_TYPE], dumps(reply | self.remarks() if self.notes else reply)


def _properties(model: ServableHandle, method: MethodSpec) -> Mapping[str, str]:
    """They describe the model's own method, and not a handler around it."""
    return {} if model.info.handler and method is model.info.default else model.info.properties
