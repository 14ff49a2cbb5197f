"""How far a model's answers at lower precision are from the exact ones."""

import math

import numpy as np

from modelpool.runtime.core.specs import Array, Values


def relative_error(got: object, exact: object) -> float:
    """The largest difference in any float array, over that array's largest magnitude. All else must be equal."""
    if isinstance(exact, dict) and isinstance(got, dict) and got.keys() == exact.keys():
        if all(isinstance(value, float) for value in exact.values()):
            return relative_error(np.array([got[key] for key in exact]), np.array([*exact.values()]))
        return max(relative_error(got[key], exact[key]) for key in exact)
    if isinstance(exact, list) and isinstance(got, list) and len(got) == len(exact):
        return max(map(relative_error, got, exact), default=0)
    if not (isinstance(exact, np.ndarray) and isinstance(got, np.ndarray) and got.shape == exact.shape):
        return 0 if got is exact else math.inf
    if exact.dtype.kind not in "fV":
        return 0 if np.array_equal(got, exact) else math.inf
    got, exact = got.astype(np.float64), exact.astype(np.float64)
    finite = np.isfinite(exact)
    if not (np.array_equal(got[~finite], exact[~finite], equal_nan=True) and np.isfinite(got[finite]).all()):
        return math.inf
    difference, size = np.abs(got[finite] - exact[finite]).max(initial=0), np.abs(exact[finite]).max(initial=0)
    return float(difference / size) if size else math.inf if difference else 0


def noise(got: Values, exact: Values) -> float:
    """The squared difference over the squared size, summed over the float outputs. It changes smoothly."""
    total = 0.0
    for name, array in exact.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.any():
            if np.shape(got[name]) != array.shape:
                return math.inf
            ours, theirs = (one[np.isfinite(array)].astype(np.float64) for one in (got[name], array))
            total += np.square(ours - theirs).sum() / (np.square(theirs).sum() or 1)
    return float(total) if math.isfinite(total) else math.inf


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return scaled
