"""The Open Inference Protocol's classification extension."""

import math

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import Array, TensorSpec


def top_classes(spec: TensorSpec, scores: Array, count: int, by_row: bool) -> Array:
    """`value:index`, with `:label` where the model has labels, best first."""
    if scores.dtype.kind in "Ob":
        raise InvalidInputError(f"output {quote(spec.name)} is {spec.dtype}, and classification needs numbers")
    rows = scores.reshape(len(scores), math.prod(scores.shape[1:])) if by_row else scores.reshape(1, scores.size)
    # Sorted backwards, so that of equal scores the lower index comes first.
    best = rows.shape[1] - 1 - np.argsort(rows[:, ::-1], stable=True)[:, ::-1][:, :count]
    texts = np.empty(best.shape, object)
    for (row, place), index in np.ndenumerate(best):
        texts[row, place] = f"{rows[row, index]!s}:{index}" + (f":{spec.classes[index]}" if spec.classes else "")
    return texts if by_row else texts[0]
