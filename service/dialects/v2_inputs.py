"""The input tensors of an Open Inference Protocol request."""

import math
from collections.abc import Container
from functools import lru_cache
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.runtime.core.specs import MAX_RANK, Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import Unconverted, conform, convert
from modelpool.service.formats.json_reader import JsonDocument, plain
from modelpool.service.formats.raw_tensors import DATATYPES, read_raw

_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items() if dtype != "bytes"}
_FIELDS = frozenset({"name", "shape", "datatype", "parameters", "data"})


def read_listed(document: JsonDocument, listed: Any, raw: memoryview, method: MethodSpec) -> Values:
    """`raw` is what follows the JSON: the binary tensors, in the order listed."""
    values: Values = {}
    for node in document.items(listed, '"inputs"'):
        fields = document.fields(node, "an input", _FIELDS)
        if type(name := fields.get("name")) is not str:
            raise InvalidInputError(f'each input needs a "name", got {quote(plain(name))}')
        spec = method.input(name)
        if name in values:
            raise spec.invalid("given twice")
        declared = declared_spec(spec, fields.get("datatype"))
        shape = checked_shape(spec, tuple(document.items(fields.get("shape"), 'an input\'s "shape"')))
        size = tensor_parameters(document, fields).get("binary_data_size") if "parameters" in fields else None
        if (size is None) == ((data := fields.get("data")) is None):
            raise spec.invalid('expected either "data" or the parameter "binary_data_size"')
        if size is None:
            array = _shaped(document.tensor(data, declared), spec, shape)
        elif type(size) is int and 0 <= size <= len(raw):
            array, raw = read_raw(raw[:size], declared, shape), raw[size:]
        else:
            raise spec.invalid(f"binary_data_size is {quote(plain(size))}, but the body has {len(raw)} bytes left")
        values[name] = as_input(spec, declared, array)
    if raw:
        raise InvalidInputError(f"{len(raw)} bytes are left after the binary inputs")
    document.finish()
    return whole(method, values)


def read_bare(raw: memoryview, method: MethodSpec) -> Values:
    """A body that is nothing but one row of the model's only input."""
    spec = method.only_input()
    sizes = [1, *spec.shape[1:]] if spec.shape and method.takes_rows else list(spec.shape or ())
    if spec.kind != "tensor" or spec.shape is None or sizes.count(-1) > 1 or 0 in sizes:
        raise spec.invalid("a body with no JSON header needs a tensor with at most one free axis")
    if spec.numpy_dtype.hasobject:
        raw, free = memoryview(len(raw).to_bytes(4, "little") + raw), 1
    else:
        free = len(raw) // (abs(math.prod(sizes)) * spec.numpy_dtype.itemsize)
    spec.check_shape(shape := tuple(free if size < 0 else size for size in sizes))
    return {spec.name: read_raw(raw, spec, shape)}


def as_input(spec: TensorSpec, declared: TensorSpec, array: Array | Unconverted) -> Any:
    if declared.dtype != spec.dtype and not spec.unused:
        array = convert(spec, array.array() if isinstance(array, Unconverted) else array)
    return conform(spec, array) if spec.kind == "json" else array


def whole(method: MethodSpec, values: Values) -> Values:
    method.check_complete(values)
    return {name: value for name, value in values.items() if not method.input(name).unused}


def tensor_parameters(document: JsonDocument, fields: dict[str, Any]) -> dict[str, Any]:
    refuse_shared_memory(
        parameters := {} if (node := fields.get("parameters")) is None else document.fields(node, '"parameters"')
    )
    return parameters


def refuse_shared_memory(parameters: Container[str]) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidInputError(
            'the parameter "shared_memory_region" needs the shared memory extension, which is not supported'
        )


def declared_spec(spec: TensorSpec, datatype: Any) -> TensorSpec:
    if spec.kind not in ("tensor", "json"):
        raise spec.invalid(f"it is a {spec.kind}, and this protocol has only tensors; use /predict")
    if type(datatype) is not str:
        raise spec.invalid(f'expected a "datatype" such as {DATATYPES[spec.dtype]}, got {quote(plain(datatype))}')
    if (dtype := _DTYPES.get(datatype) or _DTYPES.get(datatype.upper())) is None:
        raise spec.invalid(unknown("datatype", datatype, _DTYPES))
    return _of_any_shape(spec.name, "bytes" if (dtype, spec.dtype) == ("string", "bytes") else dtype, spec.nullable)


@lru_cache(maxsize=4096)
def _of_any_shape(name: str, dtype: str, nullable: bool) -> TensorSpec:
    return TensorSpec(name, dtype, None, nullable=nullable)


def checked_shape(spec: TensorSpec, shape: tuple[Any, ...]) -> tuple[int, ...]:
    for size in shape:
        if type(size) is not int or size < 0 or len(shape) > MAX_RANK:
            raise spec.invalid(
                f"expected a shape of up to {MAX_RANK} sizes, 0 or more, got {quote([*map(plain, shape)])}"
            )
    if shape == (1,) and spec.shape == ():  # as Triton's clients spell a single value
        return ()
    spec.check_shape(shape)
    return shape


def _shaped(data: Array | Unconverted, spec: TensorSpec, shape: tuple[int, ...]) -> Array | Unconverted:
    if data.shape not in (shape, (count := math.prod(shape),)) and (data.shape or count != 1):
        raise spec.invalid(f"its shape is {quote(shape)}, but its data has the shape {list(data.shape)}")
    return data.reshape(shape)
