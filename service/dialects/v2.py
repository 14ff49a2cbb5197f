"""The Open Inference Protocol, as Triton, KServe and MLServer speak it."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlencode

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.service.dialects.call import JSON_TYPE, Call, Reply, Target
from modelpool.service.dialects.classification import top_classes
from modelpool.service.dialects.merging import Mergeable, join, parse_tensors
from modelpool.service.dialects.options import set_from_query, set_option
from modelpool.service.dialects.v2_inputs import read_bare, read_listed, refuse_shared_memory, tensor_parameters
from modelpool.service.formats.json_reader import ARRAYS, MAX_FIELDS, OBJECTS, JsonDocument, plain
from modelpool.service.formats.json_writer import dumps
from modelpool.service.formats.raw_tensors import DATATYPES, write_raw

JSON_LENGTH = b"inference-header-content-length"
_SHORT_JSON = 16 * 1024
_NOTHING = memoryview(b"")
_FIELDS = frozenset({"id", "parameters", "inputs", "outputs", "model_name"})  # KServe's client sends the last
_OUTPUT_FIELDS = frozenset({"name", "parameters"})
_LONGEST_SEQUENCE_ID = 128


class V2Call(Call):
    _id: str | None = None
    _binary = False
    _forms: dict[str, tuple[bool, int]] | None = None
    """For each output that was named: whether it is binary, and how many of its classes to give."""

    _listed: tuple[JsonDocument, Any] | None = None

    parse_for_merging = staticmethod(parse_tensors)

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        self.model, self.version = target
        self.size, self._body, given = len(body), body, headers.get(JSON_LENGTH)
        self._json_length = None if given is None else _json_length(given, body)
        self.is_raw = self._json_length is not None and self._json_length < _SHORT_JSON
        if query:
            set_from_query(self, query, skip_unknown=True)  # Triton's own examples send some

    def read_options(self) -> None:
        text, self._body, self._raw = self._body, b"", _NOTHING
        if (length := self._json_length) is not None:
            text, self._raw = text[:length], memoryview(text)[length:]
            if not length:
                self._binary = True
                return
        document = JsonDocument(self._merged or text, True)
        fields = document.fields(document.root, "the body", _FIELDS)
        self._listed = document, fields.pop("inputs", None)
        if fields:
            self._read_options(document, fields)

    def _read_options(self, document: JsonDocument, fields: dict[str, Any]) -> None:
        self._id = fields.get("id")
        if not isinstance(self._id, str | None):
            raise InvalidInputError(f'"id" must be a string, got {quote(plain(self._id))}')
        if (node := fields.get("parameters")) is not None:
            self._read_parameters({key: plain(value) for key, value in document.fields(node, '"parameters"').items()})
        if (node := fields.get("outputs")) is not None:
            asked = (document.fields(one, "an output", _OUTPUT_FIELDS) for one in document.items(node, '"outputs"'))
            self._read_outputs((one.get("name"), tensor_parameters(document, one)) for one in asked)

    def _read_outputs(self, asked: Iterable[tuple[Any, dict[str, Any]]]) -> None:
        """Each one's name and parameters."""
        self._forms = {}
        for name, given in asked:
            if type(name) is not str or name in self._forms:
                raise InvalidInputError(f'each output needs a "name" of its own, got {quote(plain(name))}')
            refuse_shared_memory(given)
            self._forms[name] = _flag(given, "binary_data", self._binary), _count(given, "classification")
        set_option(self, "outputs", list(self._forms) or None)

    def _read_parameters(self, parameters: dict[str, Any]) -> None:
        """The protocol lets clients add keys of their own."""
        if parameters.get("priority"):
            raise InvalidInputError('the parameter "priority" is not supported')
        self._read_sequence(parameters)
        self._binary = _flag(parameters, "binary_data_output", False)
        set_option(self, "timeout", min(_count(parameters, "timeout"), 10**15) / 1e6 or None)
        set_option(self, "method", parameters.get("method"))
        set_option(self, "trace", parameters.get("trace"))
        set_option(self, "truncate", parameters.get("truncate"))

    def _read_sequence(self, parameters: dict[str, Any]) -> None:
        """A sequence is a session that its caller names. As in Triton, 0 and "" name none."""
        self.opens_session = _flag(parameters, "sequence_start", False)
        self.closes_session = _flag(parameters, "sequence_end", False)
        name = parameters.get("sequence_id") or None
        if name or self.opens_session or self.closes_session:
            if type(name) not in (int, str) or len(str(name)) > _LONGEST_SEQUENCE_ID:
                raise InvalidInputError(
                    f'"sequence_id" must be a whole number other than 0, or a text of 1 to {_LONGEST_SEQUENCE_ID} '
                    f"characters, got {quote(name)}"
                )
            set_option(self, "session", str(name))

    def merge(self, bodies: Sequence[bytes], parsed: Sequence[Mergeable]) -> None:
        self._merged = join(parse_tensors, bodies, parsed)
        for tensor in self._merged.root["inputs"]:
            tensor["shape"][0] = sum(one[1] for one in parsed)

    def can_be_merged(self) -> bool:
        return self._json_length is None and super().can_be_merged()

    def write_own_reply(self, body: Any, model: ServableHandle, method: MethodSpec, outputs: Values) -> Reply:
        self._id = body.get("id")
        return self.write_reply(model, method, outputs, None)

    def input_names(self) -> Collection[str]:
        inputs = islice(self._listed[1], MAX_FIELDS) if self._listed and isinstance(self._listed[1], ARRAYS) else ()
        return [name for one in inputs if isinstance(one, OBJECTS) and type(name := one.get("name")) is str]

    def read_inputs(self, method: MethodSpec) -> Values:
        listed, raw = self._listed, self._raw
        self._listed, self._raw = None, _NOTHING
        return read_bare(raw, method) if listed is None else read_listed(listed[0], listed[1], raw, method)

    def is_binary(self, output: str) -> bool:
        return self._forms[output][0] if self._forms else self._binary

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        tensors: list[dict[str, Any]] = []
        raw = []
        for name, value in outputs.items():
            array, datatype = self._tensor(method, name, value)
            if self._forms[name][0] if self._forms else self._binary:
                raw.append(write_raw(array))
                size = {"binary_data_size": len(raw[-1])}
                tensors.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": size})
            else:
                tensors.append({"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel()})
        reply: dict[str, Any] = {"model_name": model.name, "model_version": model.version, "outputs": tensors}
        if self._id is not None:
            reply["id"] = self._id
        if parameters := self._reply_parameters(trace_id):
            reply["parameters"] = parameters
        text = dumps(reply)
        if not raw:
            return [JSON_TYPE], text
        headers = [(b"content-type", b"application/octet-stream"), (JSON_LENGTH, b"%d" % len(text))]
        return headers, b"".join([text, *raw])

    def _tensor(self, method: MethodSpec, name: str, value: Any) -> tuple[Array, str]:
        """An output as an array, with its datatype."""
        array = (spec := method.output(name)).as_tensor(value)
        if self._forms and (classes := self._forms[name][1]):
            return top_classes(spec, array, classes, method.takes_rows), "BYTES"
        return array, DATATYPES.get(array.dtype.name, "BYTES") if method.is_open_ended else DATATYPES[spec.dtype]

    def _reply_parameters(self, trace_id: str | None) -> dict[str, str]:
        """A parameter can't be a list or an object."""
        parameters = {"trace_id": trace_id} if trace_id else {}
        for name, remark in self.remarks().items() if self.notes else ():
            parameters[name] = urlencode(remark) if isinstance(remark, dict) else ",".join(map(str, remark))
        return parameters


def _json_length(given: bytes, body: bytes) -> int:
    if given.strip().isdigit() and len(given) < 20 and int(given) <= len(body):
        return int(given)
    raise InvalidInputError(
        f"Inference-Header-Content-Length must be from 0 to the body's {len(body)} bytes, "
        f"got {quote(given.decode('latin-1'))}"
    )


def _flag(parameters: dict[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := parameters.get(name, default), bool):
        raise InvalidInputError(f"the parameter {quote(name)} must be true or false, got {quote(plain(value))}")
    return value


def _count(parameters: dict[str, Any], name: str) -> int:
    if type(value := parameters.get(name, 0)) is not int or value < 0:
        raise InvalidInputError(f"the parameter {quote(name)} must be a whole number, got {quote(plain(value))}")
    return value
