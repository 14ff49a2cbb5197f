"""TensorFlow Serving's and KServe's `:predict`: our own bodies, with their replies."""

import base64
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MAX_RANK, MethodSpec, Values
from modelpool.service.dialects.call import JSON_TYPE, Reply
from modelpool.service.dialects.native import NPZ, NativeCall
from modelpool.service.dialects.options import set_option
from modelpool.service.formats.json_reader import ARRAYS, OBJECTS, JsonDocument, plain
from modelpool.service.formats.json_writer import dumps

DEFAULT_SIGNATURE = "serving_default"
_to_base64 = np.frompyfunc(lambda text: {"b64": base64.b64encode(text.encode()).decode()}, 1, 1)


class V1Call(NativeCall):
    _null_is_nan = True  # as pandas and MLServer write it

    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name == "parameters":  # KServe and Vertex AI let clients add keys of their own
            document.fields({} if node is None else node, '"parameters"')
        elif name != "signature_name":
            super()._read_field(document, name, node)
        elif plain(node) not in ("", DEFAULT_SIGNATURE):
            set_option(self, "method", plain(node))

    def read_inputs(self, method: MethodSpec) -> Values:
        if NPZ not in self._accept and len(self.outputs or method.outputs) > 1:
            self._accept = b""  # SageMaker's clients accept .npy whatever the model gives
        self.by_row = self._file_type is not None and not self._accept
        if (document := self._document) is not None:
            self.by_row = (self._instances is not None or self._frame is not None) and not self._accept
            if any(spec.dtype == "string" for spec in method.inputs):
                self._inputs, self._instances = _decoded(document, self._inputs), _decoded(document, self._instances)
        return super().read_inputs(method)

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        if self._accept or self._reply_type:
            return super().write_reply(model, method, outputs, trace_id)
        answer: Any = {name: _encoded(name, value) for name, value in self._with_kept(outputs).items()}
        if len(answer) == 1:
            (answer,) = answer.values()
        elif self.by_row:
            answer = [dict(zip(answer, row, strict=True)) for row in zip(*answer.values(), strict=True)]
        reply = {"predictions" if self.by_row else "outputs": answer}
        if trace_id:
            reply["trace_id"] = trace_id
        return [JSON_TYPE], dumps(reply | self.remarks() if self.notes else reply)


def _decoded(document: JsonDocument, node: Any, depth: int = 0) -> Any:
    """The node with text in place of each {"b64": ...}."""
    if depth > MAX_RANK + 2:
        raise InvalidInputError(f"the JSON is nested too deeply; an array may have {MAX_RANK} axes")
    if isinstance(node, ARRAYS):
        return [_decoded(document, item, depth + 1) for item in node]
    if not isinstance(node, OBJECTS):
        return node
    fields = document.fields(node, "an object")
    if fields.keys() != {"b64"} or not isinstance(fields["b64"], str):
        return {name: _decoded(document, item, depth + 1) for name, item in fields.items()}
    try:
        return base64.b64decode(fields["b64"], validate=True).decode()
    except ValueError:
        raise InvalidInputError(f'"b64" must be the base64 of UTF-8 text, got {quote(fields["b64"])}') from None


def _encoded(name: str, value: Any) -> Any:
    is_text = isinstance(value, np.ndarray) and value.dtype.hasobject
    return _to_base64(value) if is_text and name.endswith("_bytes") else value
