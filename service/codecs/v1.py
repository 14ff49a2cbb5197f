"""TensorFlow Serving's and KServe's `:predict`, and SageMaker's `/invocations`: our own bodies, with their replies."""

import base64
from typing import Any

import numpy as np

from modelpool.runtime.errors import InvalidInputError, quote
from modelpool.runtime.specs import MAX_RANK, MethodSpec, Values
from modelpool.service.codecs.call import JSON_TYPE, Headers
from modelpool.service.codecs.json_reader import ARRAYS, OBJECTS, JsonDocument, plain
from modelpool.service.codecs.json_writer import dumps
from modelpool.service.codecs.native import NativeCall
from modelpool.service.codecs.options import set_option

DEFAULT_SIGNATURE = "serving_default"
_to_base64 = np.frompyfunc(lambda text: {"b64": base64.b64encode(text.encode()).decode()}, 1, 1)


class V1Call(NativeCall):
    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name != "signature_name":
            super()._read_field(document, name, node)
        elif plain(node) not in ("", DEFAULT_SIGNATURE):
            set_option(self, "method", plain(node))

    def read_inputs(self, method: MethodSpec) -> Values:
        if type(self._content) is tuple:
            document, inputs, instances = self._content
            self.by_row = instances is not None and not self._wants_npz
            if any(spec.dtype == "string" for spec in method.inputs):
                self._content = document, _decoded(document, inputs), _decoded(document, instances)
        return super().read_inputs(method)

    def write_reply(self, model: str, version: str, method: MethodSpec, outputs: Values) -> tuple[Headers, bytes]:
        if self._wants_npz:
            return super().write_reply(model, version, method, outputs)
        outputs = {name: _encoded(name, value) for name, value in outputs.items()}
        if len(outputs) == 1:
            (answer,) = outputs.values()
        else:
            answer = (
                [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
                if self.by_row
                else outputs
            )
        reply = {"predictions" if self.by_row else "outputs": answer}
        if self.trace_id:
            reply["trace_id"] = self.trace_id
        return [JSON_TYPE], dumps(reply)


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
