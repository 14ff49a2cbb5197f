"""Reads JSON bodies. Arrays of numbers go from the parser's tape to numpy, with no Python object for each element."""

import json
import math
from typing import Any

import numpy as np
import simdjson

from modelpool.runtime.errors import InvalidInputError, TooLargeError, quote, unknown
from modelpool.runtime.npy import NPY_MAGIC, NPZ_MAGIC
from modelpool.runtime.specs import MAX_RANK, Array, TensorSpec
from modelpool.runtime.values import conform, convert, flatten

MAX_VALUES = 2**24 - 2  # simdjson counts an array's length in 24 bits
MAX_FIELDS = 4096  # and finds a field by a linear search
OBJECTS = (simdjson.Object, dict)
ARRAYS = (simdjson.Array, list)
_BUFFERS = {"f": ("d", np.float64), "V": ("d", np.float64), "i": ("i", np.int64), "u": ("u", np.uint64)}


class JsonDocument:
    """A parsed body. Its nodes are opaque: read them through its methods, and call `finish` last."""

    __slots__ = ("_buffered", "_unseen_arrays", "root")

    def __init__(self, body: bytes) -> None:
        if len(body) > MAX_VALUES and body.count(b",") >= MAX_VALUES:
            raise TooLargeError(f"a JSON body may hold {MAX_VALUES} values; send this as binary")
        try:
            self.root = simdjson.Parser().parse(body)
        except (ValueError, RuntimeError):
            self.root = _parse_leniently(body)
        self._unseen_arrays = body.count(b"[")
        self._buffered: list[tuple[Any, TensorSpec]] = []

    def fields(self, node: Any, what: str, known: frozenset[str] | None = None) -> dict[str, Any]:
        if not isinstance(node, OBJECTS):
            raise InvalidInputError(f"{what} must be a JSON object, got {quote(plain(node))}")
        if (count := len(node)) > MAX_FIELDS:
            raise TooLargeError(f"{what} has {count} fields, over the limit of {MAX_FIELDS}")
        try:
            fields = {}
            for name in node:
                fields[name] = node[name]
        except KeyError:
            raise InvalidInputError(f"{what} has a field with NUL in its name") from None
        if len(fields) < count:
            _unique([(name, None) for name in node])
        if known and not known.issuperset(fields):
            raise InvalidInputError(f"{what} has an {unknown('field', min(fields.keys() - known), sorted(known))}")
        return fields

    def items(self, node: Any, what: str) -> list[Any]:
        if not isinstance(node, ARRAYS):
            raise InvalidInputError(f"{what} must be a JSON array, got {quote(plain(node))}")
        self._unseen_arrays -= 1
        return list(node)

    def tensor(self, node: Any, spec: TensorSpec) -> Any:
        """A node as the input that `spec` describes."""
        if type(node) is simdjson.Array and spec.kind == "tensor" and (array := self._numbers(node, spec)) is not None:
            spec.check_shape(array.shape)
            return convert(spec, array)
        if spec.kind == "map" and isinstance(node, OBJECTS):
            return conform(spec, {key: plain(item) for key, item in self.fields(node, quote(spec.name)).items()})
        return conform(spec, plain(node))

    def finish(self) -> None:
        """Copying from the tape flattens `[1, [2]]` too. If every bracket is accounted for, there was none such."""
        if self._unseen_arrays:
            for node, spec in self._buffered:
                flatten(spec, node.as_list())

    def _numbers(self, node: Any, spec: TensorSpec) -> Array | None:
        """None for anything but a regular array of plain numbers. The general path then reads it, or says why not."""
        if (buffer := _BUFFERS.get(spec.numpy_dtype.kind)) is None:
            return None
        try:
            flat = np.frombuffer(node.as_buffer(of_type=buffer[0]), buffer[1])
        except (TypeError, ValueError):
            return None
        shape, level, arrays = [len(node)], [node], 1
        while shape[-1] and type(first := level[0][0]) is simdjson.Array:
            level = [first] if len(level) == shape[-1] == 1 else [row for parent in level for row in parent]
            length = len(level[0])
            for row in level:
                if type(row) is not simdjson.Array or len(row) != length:
                    return None
            shape.append(length)
            arrays += len(level)
            if len(shape) > MAX_RANK:
                return None
        if not flat.size or flat.size != len(level) * shape[-1]:
            return None
        self._unseen_arrays -= arrays
        self._buffered.append((node, spec))
        return flat.reshape(shape)


def plain(node: Any) -> Any:
    """A node as Python's own types."""
    if type(node) is simdjson.Array:
        return node.as_list()
    return node.as_dict() if type(node) is simdjson.Object else node


def _parse_leniently(body: bytes) -> Any:
    """The standard library also reads bare NaN, huge integers and UTF-16, and says where a mistake is."""
    if not body.strip():
        raise InvalidInputError('the body is empty; expected JSON such as {"inputs": ...}')
    for magic, media_type in ((NPY_MAGIC, "application/x-npy"), (NPZ_MAGIC, "application/x-npz")):
        if body.startswith(magic):
            raise InvalidInputError(f"the body is not JSON; send it with Content-Type: {media_type}")
    try:
        return json.loads(body, parse_float=_finite_float, object_pairs_hook=_unique)
    except RecursionError:
        raise InvalidInputError(f"the JSON is nested too deeply; an array may have {MAX_RANK} axes") from None
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"the body is not UTF-8 text: byte {error.start} is not valid") from error
    except ValueError as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from error


def _finite_float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise InvalidInputError(f"the number {text[:40]} is out of range for float64")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidInputError(f"the field {quote(name)} is given twice")
        fields[name] = value
    return fields
