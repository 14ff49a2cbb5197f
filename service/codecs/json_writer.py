"""Writes arrays as JSON that reads back to the same values."""

import math
from typing import Any

import numpy as np
import orjson

from modelpool.runtime.specs import Array

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS


def dumps(document: Any) -> bytes:
    text = orjson.dumps(document, _writable, _OPTIONS)
    if b"null" in text:  # which is how orjson writes a float that is not finite
        return orjson.dumps(_spell_out(document), _writable, _OPTIONS)
    return text


def _writable(array: Array) -> Any:
    """Called for the arrays that orjson can't write itself."""
    # orjson doesn't know `longlong` scalars, which is what ONNX Runtime's int64 arrays hold.
    if array.dtype.hasobject or (array.ndim == 0 and array.dtype.kind in "iu"):
        return array.tolist()
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return array[()] if array.ndim == 0 else np.ascontiguousarray(array)


def _spell_out(value: Any) -> Any:
    """The same document, with "NaN", "Infinity" and "-Infinity" for floats that are not finite."""
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fV" and not np.isfinite(value).all():
        # Through JSON and back, so that the finite values keep their short form.
        written = np.array(orjson.loads(orjson.dumps(np.asarray(value), _writable, _OPTIONS)), object)
        for text, where in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
            written[where(value.astype(np.float64))] = text
        return written.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
