"""Writes arrays as JSON that reads back to the same values."""

import base64
import math
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from modelpool.runtime.core.specs import Array

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_NON_FINITE = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)


def dumps(document: Any) -> bytes:
    text = orjson.dumps(document, _writable, _OPTIONS)
    # orjson writes null for a float that is not finite. The numbers after the last l are slow to search.
    if text.find(b"null", 0, text.rfind(b"l") + 1) >= 0:
        return orjson.dumps(_spell_out(document), _writable, _OPTIONS)
    return text


def _writable(array: Any) -> Any:
    """Called for what orjson can't write itself."""
    if isinstance(array, bytes):
        return base64.b64encode(array).decode()
    if isinstance(array, date | Decimal | timedelta):  # from a table
        return array.isoformat() if isinstance(array, date) else str(array)
    if not isinstance(array, np.ndarray):
        return array.item()  # orjson reports it if this is no numpy scalar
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
        return orjson.Fragment(_dump_non_finite(np.asarray(value)))
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _dump_non_finite(array: Array) -> bytes:
    """orjson writes null for each value that is not finite. This puts that value's name in its place."""
    template = orjson.dumps(array, _writable, _OPTIONS).replace(b"null", b"%b")
    values = array[~np.isfinite(array)].astype(np.float32)
    return template % tuple(_NON_FINITE[np.isinf(values).astype(np.int8) + np.isneginf(values)])
