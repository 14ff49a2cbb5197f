"""Reads JSON bodies. Arrays of numbers go from the parser's tape to numpy, with no Python object for each element."""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import simdjson

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote, unknown
from modelpool.runtime.core.npy import NPY_MAGIC, NPZ_MAGIC
from modelpool.runtime.core.specs import MAX_RANK, TensorSpec
from modelpool.runtime.core.values import Unconverted, conform, flatten
from modelpool.runtime.system.allocator import trim_allocator

MAX_VALUES = 2**24 - 2  # simdjson counts an array's length in 24 bits
MAX_FIELDS = 4096  # and finds a field by a linear search
OBJECTS = (simdjson.Object, dict)
ARRAYS = (simdjson.Array, list)
_DOUBLES = ("d", np.dtype(np.float64))
_BUFFERS = {"f": _DOUBLES, "V": _DOUBLES, "i": ("i", np.dtype(np.int64)), "u": ("u", np.dtype(np.uint64))}
_LARGEST_FOR_THE_SHARED_PARSER = 64 * 1024  # which keeps memory for the largest body that it has seen
_HUGE = 16 * 2**20
_shared_parser = simdjson.Parser()


class ParsedJson(NamedTuple):
    """A body as Python's own types, with no field given twice."""

    root: Any
    may_have_booleans: bool


class JsonDocument:
    """A parsed body. Its nodes are opaque: read them through its methods, and call `finish` last."""

    __slots__ = ("_buffered", "_may_have_booleans", "_null_is_nan", "_unseen_arrays", "root")

    def __init__(self, body: bytes | ParsedJson, null_is_nan: bool = False) -> None:
        self._null_is_nan = null_is_nan
        self._buffered: list[tuple[Any, TensorSpec]] = []
        if isinstance(body, ParsedJson):
            (self.root, self._may_have_booleans), self._unseen_arrays = body, 0
            return
        try:
            # The shared parser raises RuntimeError while a node of its last document is alive.
            self.root = _shared_parser.parse(body) if len(body) <= _LARGEST_FOR_THE_SHARED_PARSER else _parse(body)
        except (ValueError, RuntimeError):
            self.root = _parse(body)
        self._may_have_booleans, self._unseen_arrays = True, body.count(b"[")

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
            _without_duplicates([(name, None) for name in node])
        if known and not known.issuperset(fields):
            raise InvalidInputError(f"{what} has an {unknown('field', min(fields.keys() - known), sorted(known))}")
        return fields

    def items(self, node: Any, what: str) -> list[Any]:
        return [*self.each(node, what)]

    def each(self, node: Any, what: str) -> Iterator[Any]:
        if not isinstance(node, ARRAYS):
            raise InvalidInputError(f"{what} must be a JSON array, got {quote(plain(node))}")
        self._unseen_arrays -= 1
        return iter(node)

    def tensor(self, node: Any, spec: TensorSpec) -> Any:
        """A node as the input that `spec` describes."""
        if type(node) is simdjson.Array and spec.kind == "tensor" and (numbers := self._numbers(node, spec)):
            spec.check_shape(numbers.shape)
            return numbers
        if type(node) is list and not self._may_have_booleans and (numbers := _packed(node, spec)):
            spec.check_shape(numbers.shape)
            return numbers
        if self._null_is_nan and spec.kind == "tensor" and spec.numpy_dtype.kind in "fV":
            shape, items = flatten(spec, node := plain(node))
            if None in items:
                spec.check_shape(shape)
                node = np.array([math.nan if item is None else item for item in items], object).reshape(shape)
        if spec.kind == "map" and isinstance(node, OBJECTS):
            return conform(spec, {key: plain(item) for key, item in self.fields(node, quote(spec.name)).items()})
        return conform(spec, plain(node))

    def finish(self) -> None:
        """Refuses ragged arrays such as `[1, [2]]`, which simdjson flattens. They show as uncounted brackets."""
        if self._unseen_arrays:
            for node, spec in self._buffered:
                flatten(spec, node.as_list())

    def _numbers(self, node: Any, spec: TensorSpec) -> Unconverted | None:
        """None for anything but a regular array of plain numbers. The general path then reads it, or says why not."""
        if (kind := _BUFFERS.get(spec.numpy_dtype.kind)) is None:
            return None
        try:
            buffer = node.as_buffer(of_type=kind[0])
        except (TypeError, ValueError):
            return None
        if not buffer.size:
            return None
        shape: list[int] = []
        first, count, arrays = node, 1, 0
        while type(first) is simdjson.Array and (length := len(first)) and len(shape) < MAX_RANK:
            shape.append(length)
            arrays += count
            count *= length
            first = first[0]
        if (
            type(first) is simdjson.Array
            or buffer.size != 8 * count
            or (arrays > len(shape) and not _is_regular(node, shape))
        ):
            return None
        self._unseen_arrays -= arrays
        self._buffered.append((node, spec))
        return Unconverted(spec, tuple(shape), buffer, kind[1], count)


def _packed(node: list[Any], spec: TensorSpec) -> Unconverted | None:
    """As `_numbers`, for lists. `struct` checks and converts a row in one call, but would take `true` for 1."""
    if spec.kind != "tensor" or (kind := _BUFFERS.get(spec.numpy_dtype.kind)) is None:
        return None
    shape, rows = [len(node)], [node]
    try:
        while type(rows[0][0]) is list:
            if len(shape) == MAX_RANK or {*map(len, rows)} != {shape[-1]}:
                return None
            rows = [*chain.from_iterable(rows)]
            shape.append(len(rows[0]))
        buffer = bytearray().join(starmap(struct.Struct(f"{shape[-1]}{kind[1].char}").pack, rows))
    except (struct.error, TypeError, IndexError):
        return None
    return Unconverted(spec, tuple(shape), buffer, kind[1], len(buffer) // 8)


def _is_regular(node: Any, shape: list[int]) -> bool:
    """Whether every array on one level has the same length. It holds few nodes at a time."""
    rows: Iterable[Any] = [node]
    for length in shape[:-1]:
        rows = chain.from_iterable(map(partial(_of_length, length), rows))
    try:
        return all(type(row) is simdjson.Array and len(row) == shape[-1] for row in rows)
    except ValueError:
        return False


def _of_length(length: int, node: Any) -> Any:
    if type(node) is not simdjson.Array or len(node) != length:
        raise ValueError
    return node


def _parse(body: bytes) -> Any:
    if len(body) > MAX_VALUES and body.count(b",") >= MAX_VALUES:
        raise TooLargeError(f"a JSON body may hold {MAX_VALUES} values; send this as binary")
    if len(body) > _HUGE:
        trim_allocator()  # the parser takes four times the body, in pages of its own
    try:
        return simdjson.Parser().parse(body)
    except (ValueError, RuntimeError):
        return _parse_with_stdlib(body)


def plain(node: Any) -> Any:
    """A node as Python's own types."""
    if type(node) is simdjson.Array:
        return node.as_list()
    return node.as_dict() if type(node) is simdjson.Object else node


def _parse_with_stdlib(body: bytes) -> Any:
    """The standard library also reads bare NaN, huge integers and UTF-16, and says where a mistake is."""
    if not body.strip():
        raise InvalidInputError('the body is empty; expected JSON such as {"inputs": ...}')
    for magic, media_type in ((NPY_MAGIC, "application/x-npy"), (NPZ_MAGIC, "application/x-npz")):
        if body.startswith(magic):
            raise InvalidInputError(f"the body is not JSON; send it with Content-Type: {media_type}")
    try:
        return json.loads(body, parse_float=_finite_float, object_pairs_hook=_without_duplicates)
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


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise InvalidInputError(f"the field {quote(name)} is given twice")
        fields[name] = value
    return fields
