"""Finds the step of a graph that carries values from one row to another.

An engine runs its graph on two rows, and again with a third before them, and keeps every value on the way. Whatever is
computed from the inputs must keep one axis for the rows, hold the same values for the same rows, and not be worked on
along that axis. This finds a reduction even when it changes no output for ordinary values.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import quote
from modelpool.runtime.core.specs import MAX_RANK, Array, Values

FEWER_ROWS, MORE_ROWS = 2, 3
EVERY_AXIS = range(MAX_RANK)
_NOISE = 0.01  # of a value's largest element: far above a changed order of summation, and far below another row


@dataclass(frozen=True)
class Step:
    kind: str
    name: str
    inputs: Sequence[str]
    """The values that it reads, without those whose shape is all that it reads."""
    outputs: Sequence[str]
    along: Sequence[int] = ()
    """The axes along which it combines or moves the elements of its first input."""
    indices: str | None = None
    """For a look-up, the value that says where. It crosses rows unseen only if callers choose that."""


def first_crossing(steps: Iterable[Step], inputs: Collection[str], fewer: Values, more: Values) -> str | None:
    """`steps` are in the order that they run. `fewer` and `more` hold the values of the two runs by name."""
    row_axes: dict[str, int | None] = dict.fromkeys(inputs, 0)
    for step in steps:
        if row_axes.keys().isdisjoint(step.inputs):
            continue
        found = f"the {step.kind} node {quote(step.name)} carries values across rows"
        if step.along is EVERY_AXIS or _works_along_rows(step, row_axes, fewer):
            return found
        for name in step.outputs:
            row_axes[name] = None
            if isinstance(fewer.get(name), np.ndarray) and (fewer[name].size or more[name].size):
                row_axes[name] = axis = _row_axis(fewer[name], more[name])
                if axis is None:
                    return found
    return None


def _works_along_rows(step: Step, row_axes: dict[str, int | None], values: Values) -> bool:
    if (axis := row_axes.get(step.inputs[0])) is None or (step.indices and step.indices not in row_axes):
        return False
    return axis in step.along or axis - values[step.inputs[0]].ndim in step.along


def _row_axis(fewer: Array, more: Array) -> int | None:
    if fewer.ndim != more.ndim:
        return None
    grown = [axis for axis in range(fewer.ndim) if fewer.shape[axis] != more.shape[axis]]
    if fewer.dtype.hasobject and grown[:1] == [0]:  # a tokeniser pads its words to the longest row
        return 0 if len(fewer) * MORE_ROWS == len(more) * FEWER_ROWS else None
    if len(grown) != 1 or (size := fewer.shape[grown[0]]) * MORE_ROWS != more.shape[grown[0]] * FEWER_ROWS:
        return None
    # A reshape may have folded other axes into this one, before the rows or after them.
    each, leading = size // FEWER_ROWS, math.prod(fewer.shape[: grown[0]])
    for before in (count for count in range(1, each + 1) if not each % count):
        first, second = fewer.reshape(leading * before, FEWER_ROWS, -1), more.reshape(leading * before, MORE_ROWS, -1)
        if _alike(first, second[:, -FEWER_ROWS:]):
            return grown[0]
    return None


def _alike(first: Any, second: Any) -> bool:
    if first.dtype.kind in "Ob":
        return bool(np.array_equal(first, second))
    with np.errstate(all="ignore"):
        first, second = first.astype(np.float64), second.astype(np.float64)
        largest = np.abs(first[np.isfinite(first)]).max(initial=0)
        return bool(np.allclose(first, second, 0, _NOISE * largest + 1e-5, equal_nan=True))
