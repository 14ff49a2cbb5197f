"""modelpool's own dialect: JSON, .npy or .npz in, and JSON or .npz out."""

from typing import Any
from urllib.parse import quote as percent_encode

from modelpool.runtime.npy import read_npy, read_npz, write_npz
from modelpool.runtime.specs import MethodSpec, Values
from modelpool.runtime.values import conform_all
from modelpool.service.codecs.call import JSON_TYPE, Call, Headers, Message
from modelpool.service.codecs.json_inputs import read_tensors
from modelpool.service.codecs.json_reader import ARRAYS, JsonDocument, plain
from modelpool.service.codecs.json_writer import dumps
from modelpool.service.codecs.options import set_from_query, set_option

NPY, NPZ = b"application/x-npy", b"application/x-npz"


class NativeCall(Call):
    def __init__(self, message: Message) -> None:
        (self.model, self.version), headers, body = message.target, message.headers, message.body
        if message.query:
            set_from_query(self, message.query)
        self._wants_npz = NPZ in headers.get(b"accept", b"").lower()
        media_type = headers.get(b"content-type", b"").lower()
        self._content: Any
        if media_type.startswith(NPY):
            self._content = read_npy(body)
        elif media_type.startswith(NPZ):
            self._content = read_npz(body, message.max_bytes)
        else:
            self._content = self._read_json(JsonDocument(body))

    def _read_json(self, document: JsonDocument) -> tuple[JsonDocument, Any, Any]:
        fields = document.fields(document.root, "the body")
        inputs, instances = fields.pop("inputs", None), fields.pop("instances", None)
        for name, node in fields.items():
            self._read_field(document, name, node)
        return document, inputs, instances

    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name == "outputs" and isinstance(node, ARRAYS):
            set_option(self, name, [*map(plain, document.items(node, name))])
        else:
            set_option(self, name, plain(node))

    def read_inputs(self, method: MethodSpec) -> Values:
        content, self._content = self._content, None
        if type(content) is tuple:
            document, inputs, instances = content
            return read_tensors(document, inputs, instances, method)
        return conform_all(method, content if isinstance(content, dict) else {method.only_input().name: content})

    def write_reply(self, model: str, version: str, method: MethodSpec, outputs: Values) -> tuple[Headers, bytes]:
        if self._wants_npz:
            arrays = {name: method.output(name).as_tensor(value) for name, value in outputs.items()}
            names = [(b"x-model", percent_encode(model).encode()), (b"x-model-version", version.encode())]
            return [(b"content-type", NPZ), *names], write_npz(arrays)
        reply = {"model": model, "version": version, "outputs": outputs}
        if self.trace_id:
            reply["trace_id"] = self.trace_id
        return [JSON_TYPE], dumps(reply)
