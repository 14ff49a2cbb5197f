"""Stacks requests along axis 0, splits the answer, and compares it with answers given alone."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from modelpool.runtime.errors import quote
from modelpool.runtime.specs import Values

# Relative and absolute slack for a changed order of summation. Other types must match exactly.
_TOLERANCES = {"float64": (1e-9, 1e-12), "float32": (1e-4, 1e-5), "float16": (2e-3, 1e-4), "bfloat16": (2e-2, 1e-3)}


class MixedRowsError(Exception):
    """A batch's answer is not its members' answers, one after another."""


def stack(requests: Sequence[Values]) -> Values:
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def split(outputs: Values, rows: Sequence[int]) -> list[Values]:
    bounds = list(pairwise(accumulate(rows, initial=0)))
    total = bounds[-1][1]
    for name, value in outputs.items():
        has_rows = value.ndim > 0 if isinstance(value, np.ndarray) else _is_records(value)
        if not has_rows or len(value) != total:
            raise MixedRowsError(f"output {quote(name)} doesn't have one row for each input row")
    items = list(outputs.items())
    return [{name: value[start:end] for name, value in items} for start, end in bounds]


def check_same(together: Sequence[Values], alone: Sequence[Values]) -> None:
    for batched, single in zip(together, alone, strict=True):
        for name, value in single.items():
            if not same(batched[name], value):
                raise MixedRowsError(f"output {quote(name)} changed when rows ran together")


def same(first: Any, second: Any) -> bool:
    if _is_records(first) and _is_records(second):
        if [list(record) for record in first] != [list(record) for record in second]:
            return False
        first, second = (np.array([[*row.values()] for row in rows], np.float32) for rows in (first, second))
    if not isinstance(first, np.ndarray) or not isinstance(second, np.ndarray) or first.shape != second.shape:
        return False
    if (tolerance := _TOLERANCES.get(first.dtype.name)) is None:
        return bool(np.array_equal(first, second))
    with np.errstate(invalid="ignore"):
        return bool(np.allclose(first.astype(np.float64), second.astype(np.float64), *tolerance, equal_nan=True))


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
