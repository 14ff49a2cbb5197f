"""What a handler returns, as arrays and JSON values, so that none of its own types reaches the server."""

import base64
from datetime import date
from typing import Any

import numpy as np

from modelpool.runtime.core.specs import DTYPES, TensorSpec, Values

_BY_KINDS: dict[frozenset[type], str] = {frozenset(): "f8", frozenset({int, float}): "f8"}
_BY_KINDS |= {frozenset({kind}): dtype for kind, dtype in {float: "f8", int: "i8", bool: "?", str: "O"}.items()}
_NUMBERS = frozenset(np.dtype(name) for name in DTYPES if name not in ("string", "bfloat16"))
_EXACT_AS_A_FLOAT = 2**53


def as_outputs(result: dict[str, Any]) -> Values:
    outputs = {
        name: value if type(value) is np.ndarray and value.dtype in _NUMBERS else _output(value)
        for name, value in result.items()
        if type(name) is str
    }
    if not outputs or len(outputs) < len(result):
        raise TypeError("a handler must return a dict with at least one value, and with strings as its keys")
    return outputs


def _output(value: Any) -> Any:
    """An array if it is regular and of one type."""
    if (
        type(value) is not list
        and hasattr(value, "__array__")
        and not hasattr(value, "columns")
        and not np.ma.is_masked(value)
    ):
        if (array := np.asarray(value)).dtype in _NUMBERS:
            return array
        value = array.astype(str) if array.dtype.kind == "M" else array
    level = [value := _json(value)]
    while (kinds := frozenset(map(type, level))) == {list} and len(set(map(len, level))) == 1:
        level = [item for items in level for item in items]
    if kinds not in _BY_KINDS or (int in kinds and max(map(abs, level)) >= _EXACT_AS_A_FLOAT):
        return value
    return np.array(value, _BY_KINDS[kinds])


def _json(value: Any) -> Any:
    if value is None or type(value) in (float, bool):
        return value
    if type(value) is list or isinstance(value, list | tuple):
        return [*map(_json, value)]
    if isinstance(value, str):
        return value.encode().decode()  # which refuses half a surrogate pair, and drops a subclass
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    if isinstance(value, dict):
        return {str(key): _json(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date):
        return value.isoformat()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return _json(value.tolist())
    raise TypeError(f"a handler must return arrays, lists or JSON values, not {type(value).__name__}")


def specs_of(outputs: Values) -> tuple[TensorSpec, ...]:
    """What one run shows of the outputs. An empty list shows no type."""
    return tuple(
        TensorSpec(name, "string" if value.dtype.hasobject else value.dtype.name, (-1,) * value.ndim)
        if isinstance(value, np.ndarray) and value.size
        else TensorSpec(name, "string", (-1,) if isinstance(value, list | np.ndarray) else (), kind="json")
        for name, value in outputs.items()
    )
