"""Whether two runs gave the same answer."""

from typing import Any

import numpy as np

# Relative and absolute slack for a changed order of summation. Other types must match exactly.
_TOLERANCES = {"float64": (1e-9, 1e-12), "float32": (1e-4, 1e-5), "float16": (2e-3, 1e-4), "bfloat16": (2e-2, 1e-3)}


def same(first: Any, second: Any) -> bool:
    if is_records(first) and is_records(second):
        if [list(record) for record in first] != [list(record) for record in second]:
            return False
        first, second = (np.array([[*row.values()] for row in rows], np.float32) for rows in (first, second))
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray) or first.shape != second.shape:
        return False
    if first.tobytes() == second.tobytes():  # the usual case, and far cheaper to tell
        return True
    if (tolerance := _TOLERANCES.get(first.dtype.name)) is None:
        return bool(np.array_equal(first, second))
    with np.errstate(all="ignore"):
        return bool(np.allclose(first.astype(np.float64), second.astype(np.float64), *tolerance, equal_nan=True))


def is_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
