"""Rows that a careless or hostile caller might send, for the probe to put beside ordinary ones."""

from collections.abc import Iterator

import numpy as np

from modelpool.runtime.core.specs import Array, Values

_MOST_INPUTS_TRIED_APART = 8
_LARGEST = {"float16": 65504, "float64": 1e308}


def hostile_neighbours(ordinary: Values) -> Iterator[tuple[str, Values]]:
    """Each with a word for it. Inputs are also changed apart, since one that is refused would hide the others."""
    variants = {name: _variants(array) for name, array in ordinary.items()}
    apart = [[name] for name in ordinary][:_MOST_INPUTS_TRIED_APART] if len(ordinary) > 1 else []
    for names in (list(ordinary), *apart):
        for kind in dict.fromkeys(kind for name in names for kind in variants[name]):
            yield kind, ordinary | {name: variants[name][kind] for name in names if kind in variants[name]}


def _variants(array: Array) -> dict[str, Array]:
    fills: dict[str, object]
    if array.dtype.hasobject:
        fills = {"zero": "", "huge": "é word 1 " * 100}
    elif array.dtype.kind == "b":
        fills = {"zero": False, "huge": True}
    elif array.dtype.kind in "iu":
        # Not the very least, since dividing that by -1 ends the process.
        most = np.iinfo(array.dtype).max
        fills = {"zero": 0, "large": 100, "huge": most}
        fills |= {"negative": -1, "huge negative": -most} if array.dtype.kind == "i" else {}
    else:
        huge = _LARGEST.get(array.dtype.name, 3e38)
        with np.errstate(over="ignore"):
            large = (np.abs(array.astype(np.float64)) + 1) * 1000
        fills = {"zero": 0, "large": large, "negative": -large, "huge": huge, "huge negative": -huge}
        fills |= {"infinite": np.inf, "NaN": np.nan}
    with np.errstate(over="ignore"):
        return {kind: np.full(array.shape, fill, array.dtype) for kind, fill in fills.items()}
