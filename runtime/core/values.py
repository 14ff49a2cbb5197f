"""Turns what a caller gave into the exact arrays that a model takes, or says why it can't.

The only change ever made to a value is rounding a number to the nearest one of the model's float type.
"""

import base64
import contextvars
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.runtime.core.specs import MAX_RANK, Array, MethodSpec, TensorSpec, Values, respelled

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_MOST_TEXTS_MEASURED = 1024  # since this is done on the event loop
_FIRST_INEXACT_INTEGER = 2**53
# numpy 2 keeps its error state in the context, and copying one costs a tenth of what `errstate` does.
with np.errstate(over="raise", invalid="ignore", under="ignore"):
    _OVERFLOW_RAISES = contextvars.copy_context()
_IS_NUMPY_1 = np.__version__.startswith("1.")  # as in a worker with an old environment


class Unconverted:
    """An input's numbers as a parser left them, with their shape already checked.

    Touching numpy costs more than a small model's share of a run, so these are converted once for a whole batch.
    """

    __slots__ = ("buffer", "dtype", "nbytes", "shape", "spec")

    def __init__(self, spec: TensorSpec, shape: tuple[int, ...], buffer: Any, dtype: np.dtype[Any], count: int) -> None:
        self.spec, self.shape, self.buffer, self.dtype = spec, shape, buffer, dtype
        self.nbytes = count * spec.numpy_dtype.itemsize

    def reshape(self, shape: tuple[int, ...]) -> "Unconverted":
        self.shape = shape
        return self

    def array(self) -> Array:
        return convert(self.spec, np.ndarray(self.shape, self.dtype, self.buffer))


def converted(inputs: Values) -> Values:
    return {name: value.array() if type(value) is Unconverted else value for name, value in inputs.items()}


def concatenate(parts: list[Any]) -> Array:
    """One input of several requests, along the first axis."""
    first = parts[0]
    buffers = [part.buffer for part in parts if type(part) is Unconverted and part.dtype is first.dtype]
    if len(buffers) < len(parts):
        return np.concatenate([part.array() if type(part) is Unconverted else part for part in parts])
    return convert(first.spec, np.frombuffer(bytearray().join(buffers), first.dtype).reshape(-1, *first.shape[1:]))


def conform_all(method: MethodSpec, inputs: Mapping[str, Any]) -> Values:
    values = {}
    for name, value in respelled(method, inputs).items():
        if not (spec := method.input(name)).unused:
            values[name] = conform(spec, value)
    method.check_complete(values)
    return values


def only_asked(outputs: Values, names: Sequence[str]) -> Values:
    """For a method that gives whatever it likes. No names ask for all."""
    if not names:
        return outputs
    if lost := [name for name in names if name not in outputs]:
        raise InvalidInputError(unknown("output", lost[0], outputs))
    return {name: outputs[name] for name in names}


def conform(spec: TensorSpec, value: Any) -> Any:
    if spec.kind == "tensor":
        return _tensor(spec, value)
    if spec.kind == "json":
        return value.tolist() if isinstance(value, np.ndarray) else value
    if spec.kind == "sequence" and isinstance(value, list | tuple):
        element = TensorSpec(spec.name, spec.dtype, None)
        return [_tensor(element, item) for item in value]
    if spec.kind == "map" and isinstance(value, Mapping):
        items = _tensor(TensorSpec(spec.name, spec.dtype, (-1,)), list(value.values()))
        return dict(zip((_map_key(spec, key) for key in value), items.tolist(), strict=True))
    raise spec.invalid(f"expected a {spec.kind} of {spec.dtype}, got {quote(value)}")


def _map_key(spec: TensorSpec, key: Any) -> str | int:
    if spec.key_dtype == "string" and isinstance(key, str):
        return key
    # JSON has only strings for keys.
    if spec.key_dtype != "string" and (digits := str(key).removeprefix("-")).isdecimal() and len(digits) < 19:
        return int(key)
    raise spec.invalid(f"expected {spec.key_dtype} keys, got {quote(key)}")


def _tensor(spec: TensorSpec, value: Any) -> Array:
    if spec.shape == (-1,) and spec.dtype in ("string", "bytes") and isinstance(value, str | bytes | dict):
        value = [value]
    if type(value) is np.ndarray and value.dtype is spec.numpy_dtype and not value.dtype.hasobject:
        spec.check_shape(value.shape)
        return np.asarray(value, order="C")
    if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__array__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        spec.check_shape(value.shape)
        return np.asarray(convert(spec, np.asarray(value)), order="C")
    shape, items = flatten(spec, value)
    if not items and spec.shape:  # `[]` can't spell the axes that follow an empty one
        shape += tuple(max(size, 0) for size in spec.shape[len(shape) :])
    if spec.shape and not shape and type(value) is not str and spec.numpy_dtype.hasobject:
        raise _wrong_value(spec, value)
    spec.check_shape(shape)
    return _from_items(spec, items).reshape(shape)


def flatten(spec: TensorSpec, value: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and the elements of nested lists."""
    shape: list[int] = []
    level = [value]
    while True:
        kinds = set(map(type, level))
        if any(issubclass(kind, np.ndarray | np.generic) for kind in kinds):
            level = [item.tolist() if isinstance(item, np.ndarray | np.generic) else item for item in level]
            kinds = set(map(type, level))
        if kinds.isdisjoint((list, tuple)):
            return tuple(shape), level
        if not kinds <= {list, tuple}:
            raise spec.invalid(f"the array is ragged: axis {len(shape) - 1} mixes lists and single values")
        if len(lengths := set(map(len, level))) > 1:
            raise spec.invalid(f"the array is ragged: axis {len(shape)} has lengths {min(lengths)} and {max(lengths)}")
        if len(shape) == MAX_RANK:
            raise spec.invalid(f"the array is nested more than {MAX_RANK} deep")
        shape.append(lengths.pop())
        level = list(chain.from_iterable(level))


def _from_items(spec: TensorSpec, items: list[Any]) -> Array:
    dtype = spec.numpy_dtype
    if spec.dtype == "bytes":
        return np.array([_bytes(spec, item) for item in items], dtype)
    kinds = set(map(type, items))
    if spec.untyped and kinds == {bool}:
        return np.array(items, bool)
    if spec.untyped and dtype.kind == "O" and kinds & {int, float} and str not in kinds:
        return _from_items(replace(spec, dtype="float64"), items)
    if spec.nullable and dtype.kind == "O" and kinds - {str}:
        present = [type(item) is str or not (item is None or item != item) for item in items]
        array = np.full(len(items), None, dtype)
        array[present] = _from_items(replace(spec, nullable=False), [*compress(items, present)])
        return array
    if spec.nullable and dtype.kind == "f" and not kinds <= {int, float}:
        items = [math.nan if item is None else float(item) if type(item) is bool else item for item in items]
    if dtype.kind in "Ob":
        expected = str if dtype.kind == "O" else bool
        if kinds - {expected}:
            raise _wrong_value(spec, next(item for item in items if type(item) is not expected))
        if expected is str:
            _check_unicode(spec, items)
        return np.array(items, dtype)
    if dtype.kind in "iu":
        integers = items if kinds <= {int} else [_integer(spec, item) for item in items]
        if integers:
            _check_range(spec, min(integers), max(integers))
        return np.array(integers, dtype)
    try:
        doubles = np.array(items if kinds <= {int, float} else [_float(spec, item) for item in items], np.float64)
    except OverflowError:
        raise spec.invalid(f"a number is out of range for {spec.dtype}") from None
    return convert(spec, doubles)


def _bytes(spec: TensorSpec, item: Any) -> bytes:
    """JSON spells them as base64, as a data URL, or as TensorFlow Serving's {"b64": ...}."""
    if isinstance(item, bytes):
        return item
    text = item["b64"] if isinstance(item, dict) and item.keys() == {"b64"} else item
    if not isinstance(text, str):
        raise spec.invalid(f"expected a file's bytes, which in JSON are base64, got {quote(item)}")
    if (start := text[:200].lstrip().lower()).startswith(("http://", "https://", "file:")):
        raise spec.invalid("the server never fetches a URL; send the file's bytes, or their base64")
    digits = "".join((text.partition(",")[2] if start.startswith("data:") else text).split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise spec.invalid(f"expected base64, got {quote(text)}") from None


def _integer(spec: TensorSpec, item: Any) -> int:
    if type(item) is int:
        return item
    if type(item) is not float or not item.is_integer():
        raise _wrong_value(spec, item)
    if abs(item) >= _FIRST_INEXACT_INTEGER:
        raise spec.invalid(f"{item} may have lost digits as a float; write it as an integer")
    return int(item)


def _float(spec: TensorSpec, item: Any) -> float:
    if type(item) is int or isinstance(item, float):
        return float(item)
    if isinstance(item, str) and item in NON_FINITE:
        return NON_FINITE[item]
    if item is None:
        raise spec.invalid(f'expected {spec.dtype} values, got null; write a missing number as "NaN"')
    raise _wrong_value(spec, item)


def convert(spec: TensorSpec, array: Array) -> Array:
    """An array in the spec's element type, with its shape left alone."""
    source, target = array.dtype, spec.numpy_dtype
    if source.kind in "OUT":
        shape, items = flatten(spec, array.ravel().tolist())
        if len(shape) > 1:
            raise spec.invalid(f"expected {spec.dtype} values, got lists")
        return _from_items(spec, items).reshape(array.shape)
    if source == target or (spec.untyped and source.kind == "b"):
        return array
    if spec.untyped and target.kind == "O":
        return convert(replace(spec, dtype="float64"), array)
    if source.kind == "V" and source.name == "bfloat16":
        return convert(spec, array.astype(np.float32))
    if source.kind == "b" and spec.nullable and target.kind == "f":
        return array.astype(target)
    if source.kind not in "fiu" or target.kind in "Ob":
        raise spec.invalid(f"expected {spec.dtype} values, got {source.name}")
    if target.kind not in "iu":
        return _round(spec, array)
    if source.kind == "f" and not (whole := np.isfinite(array) & (array == np.trunc(array))).all():
        raise _wrong_value(spec, float(array[~whole].flat[0]))
    if array.size:
        _check_range(spec, int(array.min()), int(array.max()))
    return array.astype(target)


def _round(spec: TensorSpec, array: Array) -> Array:
    try:
        rounded = _OVERFLOW_RAISES.copy().run(array.astype, spec.numpy_dtype)
        # bfloat16's cast raises no overflow flag.
        if not (spec.dtype == "bfloat16" or _IS_NUMPY_1) or (np.isinf(rounded) == np.isinf(array)).all():
            return rounded
    except FloatingPointError:
        pass
    finite = array[np.isfinite(array)]
    raise spec.invalid(f"{finite[np.abs(finite).argmax()]} is out of range for {spec.dtype}")


def _check_range(spec: TensorSpec, lowest: int, highest: int) -> None:
    limits = np.iinfo(spec.numpy_dtype)
    if lowest < limits.min or highest > limits.max:
        culprit = quote(lowest if lowest < limits.min else highest)
        raise spec.invalid(f"{culprit} is out of range for {spec.dtype} ({limits.min} to {limits.max})")


def _check_unicode(spec: TensorSpec, texts: list[str]) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise spec.invalid("a string holds half of a surrogate pair, which is not valid Unicode") from None


def _wrong_value(spec: TensorSpec, item: Any) -> InvalidInputError:
    got = "a file" if isinstance(item, bytes) else quote(item)
    return spec.invalid(f"expected {spec.dtype} values, got {got}{spec.type_advice(item)}")


def size_of(inputs: Values) -> int:
    return sum(map(_size, inputs.values()))


def _size(value: Any) -> int:
    if type(value) is Unconverted:
        return value.nbytes
    if isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            return value.nbytes
        if value.size == 1:
            return sys.getsizeof(value.item())
        stride = value.size // _MOST_TEXTS_MEASURED + 1
        return stride * sum(map(sys.getsizeof, value.flat if stride == 1 else value.flat[::stride]))
    return sum(map(_size, value)) if isinstance(value, list) else sys.getsizeof(value)
