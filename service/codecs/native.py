"""modelpool's own dialect: JSON, .npy, .npz or an image in, and JSON, .npy or .npz out."""

from typing import Any
from urllib.parse import quote as percent_encode

from modelpool.runtime.choosing import Given
from modelpool.runtime.errors import InvalidInputError, quote
from modelpool.runtime.npy import holds_text, names_in_npz, read_npy, read_npz, unpacked_size, write_npy, write_npz
from modelpool.runtime.specs import MethodSpec, Values
from modelpool.runtime.values import conform_all
from modelpool.service.codecs.call import JSON_TYPE, Answerer, Reply, Target, TensorCall
from modelpool.service.codecs.json_inputs import given_in_json, read_tensors
from modelpool.service.codecs.json_reader import ARRAYS, JsonDocument, plain
from modelpool.service.codecs.json_writer import dumps
from modelpool.service.codecs.options import set_from_query, set_option

NPY, NPZ = b"application/x-npy", b"application/x-npz"


def is_image(media_type: bytes, body: bytes) -> bool:
    """curl and InferenceClient may name no type, or a wrong one."""
    return media_type.startswith(b"image/") or body.startswith((b"\xff\xd8\xff", b"\x89PNG", b"RIFF"))


class NativeCall(TensorCall):
    _null_is_nan = False
    _accept = b""
    """The Accept header, if it names a numpy format."""
    _document: JsonDocument | None = None

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        self.model, self.version = target
        self.size, self._body, self._media_type = len(body), body, headers.get(b"content-type", b"").lower()
        self._is_image = is_image(self._media_type, body)
        self.is_raw = self._is_image or self._media_type.startswith(NPY)
        if query:
            set_from_query(self, query)
        if (accept := headers.get(b"accept")) and (NPY in (accept := accept.lower()) or NPZ in accept):
            self._accept = accept

    def read_options(self) -> None:
        if self._media_type.startswith(NPZ):
            self.size, self.is_packed = unpacked_size(self._body), True
        if self.is_raw or self.is_packed:
            return
        self._document = document = JsonDocument(self._body, self._null_is_nan)
        fields = document.fields(document.root, "the body")
        self._inputs, self._instances = fields.pop("inputs", None), fields.pop("instances", None)
        for name in fields:
            self._read_field(document, name, fields[name])

    def _read_field(self, document: JsonDocument, name: str, node: Any) -> None:
        if name == "outputs" and isinstance(node, ARRAYS):
            set_option(self, name, [*map(plain, document.items(node, name))])
        else:
            set_option(self, name, plain(node))

    def given(self) -> Given:
        if self._document is not None:
            return given_in_json(self._instances if self._inputs is None else self._inputs)
        if self.is_packed:
            return frozenset(names_in_npz(self._body))
        return "bytes" if self._is_image else "string" if holds_text(self._body) else "number"

    def read_inputs(self, method: MethodSpec) -> Values:
        body, self._body = self._body, b""
        if self._is_image:
            if (spec := method.only_input()).dtype != "bytes":
                raise spec.invalid(f"expected {spec.dtype} values, got an image")
            return conform_all(method, {spec.name: body})
        if (document := self._document) is None:
            return conform_all(method, read_npz(body) if self.is_packed else {method.only_input().name: read_npy(body)})
        inputs, instances = self._inputs, self._instances
        self._document = self._inputs = self._instances = None
        return read_tensors(document, inputs, instances, method)

    def is_binary(self, output: str) -> bool:
        return bool(self._accept)

    def write_reply(self, answerer: Answerer, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        if self._accept and (reply := self._write_arrays(answerer, method, outputs)):
            return reply
        document = {"model": answerer.name, "version": answerer.version, "outputs": outputs}
        if trace_id:
            document["trace_id"] = trace_id
        if self.notes:
            document |= self.truncation()
        return [JSON_TYPE], dumps(document)

    def _write_arrays(self, answerer: Answerer, method: MethodSpec, outputs: Values) -> Reply | None:
        """None if .npy can't hold the outputs, and the caller takes JSON too."""
        if NPZ not in self._accept and len(outputs) > 1:
            if b"json" in self._accept or b"*/*" in self._accept:
                self._accept = b""
                self.reply_size(outputs)
                return None
            raise InvalidInputError(
                f'a .npy holds one array, so name one of {quote([*outputs])} in "outputs", or accept {NPZ.decode()}'
            )
        arrays = {name: method.output(name).as_tensor(value) for name, value in outputs.items()}
        kind, body = (NPZ, write_npz(arrays)) if NPZ in self._accept else (NPY, write_npy(*arrays.values()))
        names = [(b"x-model", percent_encode(answerer.name).encode()), (b"x-model-version", answerer.version.encode())]
        return [(b"content-type", kind), *names], body
