"""The Open Inference Protocol's types, and its tensors as raw little-endian bytes."""

import math
import struct

import numpy as np

from modelpool.runtime.core.specs import Array, TensorSpec

DATATYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
DATATYPES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}
DATATYPES["string"] = DATATYPES["bytes"] = "BYTES"
_LENGTH = struct.Struct("<I")


def read_raw(content: memoryview, spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    """Numbers stay where they are, unless they are not aligned. `spec` gives the name and the declared type."""
    count = math.prod(shape)
    if spec.numpy_dtype.hasobject:
        return np.array(_read_strings(content, spec, count), object).reshape(shape)
    if len(content) != (expected := count * spec.numpy_dtype.itemsize):
        raise spec.invalid(f"{DATATYPES[spec.dtype]} of shape {list(shape)} is {expected} bytes, got {len(content)}")
    array = np.frombuffer(content, spec.numpy_dtype).reshape(shape)
    if spec.dtype == "bool" and array.view(np.uint8).max(initial=0) > 1:
        raise spec.invalid("the booleans are not all 0 or 1")
    return array if array.flags.aligned else array.copy()


def write_raw(array: Array) -> bytes:
    if array.dtype.hasobject:
        return b"".join(_LENGTH.pack(len(text)) + text for text in map(str.encode, array.flat))
    return array.tobytes()


def _read_strings(content: memoryview, spec: TensorSpec, count: int) -> list[str | bytes]:
    texts: list[str | bytes] = []
    end = 0
    for index in range(count):
        start = end + _LENGTH.size
        if start > len(content) or (end := start + _LENGTH.unpack_from(content, end)[0]) > len(content):
            raise spec.invalid(f"its {len(content)} bytes end inside string {index} of {count}")
        try:
            texts.append(bytes(content[start:end]) if spec.dtype == "bytes" else str(content[start:end], "utf-8"))
        except UnicodeDecodeError:
            raise spec.invalid(f"string {index} is not UTF-8 text") from None
    if end != len(content):
        raise spec.invalid(f"{len(content) - end} bytes are left after its {count} strings")
    return texts
