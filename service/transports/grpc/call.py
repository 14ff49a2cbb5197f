"""Decodes a `ModelInferRequest` and encodes its reply, by the rules of the v2 dialect."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import convert
from modelpool.service.dialects.call import Reply, Target
from modelpool.service.dialects.merging import Mergeable
from modelpool.service.dialects.v2 import V2Call
from modelpool.service.dialects.v2_inputs import as_input, checked_shape, declared_spec, refuse_shared_memory, whole
from modelpool.service.formats.raw_tensors import DATATYPES, read_raw, write_raw
from modelpool.service.transports.grpc.messages import message_class, parameters_of

_Request, _Response = message_class("ModelInferRequest"), message_class("ModelInferResponse")
_StreamResponse = message_class("ModelStreamInferResponse")
# The field of typed contents for each datatype that has one, and that field's own type.
_CONTENTS = {"BOOL": ("bool", "?"), "FP32": ("fp32", "f4"), "FP64": ("fp64", "f8"), "BYTES": ("bytes", "O")}
_CONTENTS |= {f"{sign}INT{bits}": (f"{sign}int".lower(), "i8") for sign in ("", "U") for bits in (8, 16, 32)}
_CONTENTS |= {"INT64": ("int64", "i8"), "UINT64": ("uint64", "u8")}
_RAW_SIZES = {
    DATATYPES[name]: np.dtype(name).itemsize for name in DATATYPES if name not in ("string", "bytes", "bfloat16")
}


class GrpcCall(V2Call):
    is_raw = True
    seconds_left: float | None = None
    """Until the call's own deadline."""
    _request: Any = None

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        self.size, self._body = len(body), body

    @staticmethod
    def parse_for_merging(text: bytes) -> Mergeable:
        """Its form is the message itself, less its id and its rows."""
        try:
            request = _Request.FromString(text)
        except DecodeError:
            raise ValueError from None
        own_id, raw, (rows,) = request.id, [*request.raw_input_contents], {one.shape[0] for one in request.inputs}
        request.ClearField("id")
        request.ClearField("raw_input_contents")
        contents: list[Any] = []
        for at, tensor in enumerate(request.inputs):
            if raw:
                contents.append(raw[at])
                count = len(raw[at]) / _RAW_SIZES[tensor.datatype]
            else:
                ((field, values),) = tensor.contents.ListFields()
                contents.append((field.name, [*values]))
                count = len(values)
                tensor.ClearField("contents")
            if count != math.prod(tensor.shape) or rows < 1:
                raise ValueError
            tensor.shape[0] = 0
        if len(raw) not in (0, len(contents)):
            raise ValueError
        return (request.SerializeToString(deterministic=True), bool(raw)), rows, own_id, contents

    def merge(self, bodies: Sequence[bytes], parsed: Sequence[Mergeable]) -> None:
        self._request = request = _Request.FromString(bodies[0])
        for at, tensor in enumerate(request.inputs):
            tensor.shape[0], contents = sum(one[1] for one in parsed), [one[3][at] for one in parsed]
            if request.raw_input_contents:
                request.raw_input_contents[at] = b"".join(contents)
            else:
                for field, values in contents[1:]:
                    getattr(tensor.contents, field).extend(values)

    def can_be_merged(self) -> bool:
        return not (self.trace or self.options or self.session)

    def write_own_reply(self, body: Any, model: ServableHandle, method: MethodSpec, outputs: Values) -> Reply:
        self._id = body
        return self.write_reply(model, method, outputs, None)

    def read_options(self) -> None:
        try:
            self._request = request = self._request or _Request.FromString(self._body)
        except DecodeError as error:
            raise InvalidInputError("the message is not a ModelInferRequest") from error
        self._body, self._id = b"", request.id
        self.model, self.version = request.model_name or None, request.model_version or None
        self.is_raw = self._is_answered_raw = bool(request.raw_input_contents)
        if request.parameters:
            self._read_parameters(parameters_of(request))
        if request.outputs:
            self._read_outputs((output.name, parameters_of(output)) for output in request.outputs)
        if self.seconds_left is not None:
            self.timeout = min(self.timeout or math.inf, max(self.seconds_left, 1e-6))

    def input_names(self) -> list[str]:
        return [tensor.name for tensor in self._request.inputs]

    def read_inputs(self, method: MethodSpec) -> Values:
        request, self._request, values = self._request, None, {}
        if (raw := request.raw_input_contents) and len(raw) != len(request.inputs):
            raise InvalidInputError(f"there are {len(raw)} raw_input_contents for {len(request.inputs)} inputs")
        for index, tensor in enumerate(request.inputs):
            if (spec := method.input(tensor.name)).name in values:
                raise spec.invalid("given twice")
            refuse_shared_memory(tensor.parameters)
            declared, shape = declared_spec(spec, tensor.datatype), checked_shape(spec, tuple(tensor.shape))
            if raw and tensor.contents.ListFields():
                raise spec.invalid("it has both typed and raw contents")
            array = read_raw(memoryview(raw[index]), declared, shape) if raw else _read_typed(tensor, declared, shape)
            values[spec.name] = as_input(spec, declared, array)
        return whole(method, values)

    def is_binary(self, output: str) -> bool:
        return self._is_answered_raw

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        return [], self._response(model, method, outputs, trace_id).SerializeToString()

    def _response(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Any:
        """The reply has raw contents if the request had, or if an output's datatype has no typed contents."""
        reply = _Response(model_name=model.name, model_version=model.version, id=self._id)
        tensors = {name: self._tensor(method, name, value) for name, value in outputs.items()}
        is_raw = self._is_answered_raw or any(datatype not in _CONTENTS for _, datatype in tensors.values())
        for name, (array, datatype) in tensors.items():
            output = reply.outputs.add(name=name, datatype=datatype, shape=array.shape)
            if is_raw:
                reply.raw_output_contents.append(write_raw(array))
            else:
                items = map(str.encode, array.flat) if datatype == "BYTES" else array.ravel().tolist()
                getattr(output.contents, f"{_CONTENTS[datatype][0]}_contents").extend(items)
        for name, text in self._reply_parameters(trace_id).items():
            reply.parameters[name].string_param = text
        return reply


class StreamCall(GrpcCall):
    """One request of `ModelStreamInfer`. Its replies say whether they are its last, as Triton's do."""

    wants_events, _wants_an_empty_last = True, False

    def _read_parameters(self, parameters: dict[str, Any]) -> None:
        super()._read_parameters(parameters)
        self._wants_an_empty_last = bool(parameters.get("triton_enable_empty_final_response"))

    def write_event(self, model: ServableHandle, method: MethodSpec, result: Values) -> bytes:
        self._wants_an_empty_last &= method.streams
        return _streamed(self._response(model, method, result, None), not method.streams)

    def write_last_event(self, trace_id: str | None) -> bytes:
        return _streamed(self._empty_response(), True) if self._wants_an_empty_last else b""

    def write_error(self, message: str) -> bytes:
        return _streamed(self._empty_response(), True, message)

    def _empty_response(self) -> Any:
        return _Response(model_name=self.model, id=self._id)


def _streamed(response: Any, is_last: bool, error: str = "") -> bytes:
    response.parameters["triton_final_response"].bool_param = is_last
    return bytes(_StreamResponse(infer_response=response, error_message=error).SerializeToString())


def _read_typed(tensor: Any, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    if (form := _CONTENTS.get(tensor.datatype.upper())) is None:
        raise spec.invalid(f"{tensor.datatype} can be sent only in raw_input_contents")
    items = getattr(tensor.contents, field := f"{form[0]}_contents")
    if len(items) != math.prod(shape) or len(tensor.contents.ListFields()) > bool(items):
        raise spec.invalid(f"its shape is {list(shape)}, so it needs {math.prod(shape)} values, all in {field}")
    try:
        items = [item.decode() for item in items] if spec.dtype == "string" else items
    except UnicodeDecodeError:
        raise spec.invalid("a string is not UTF-8 text") from None
    return convert(spec, np.fromiter(items, form[1], len(items)).reshape(shape))
