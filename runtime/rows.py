"""Takes a request apart into rows that are answered one by one, and puts the answers together again."""

from collections.abc import Sequence

import numpy as np

from modelpool.runtime.errors import InvalidInputError, TooLargeError, quote
from modelpool.runtime.specs import MethodSpec, Values

MAX_ROWS = 16_384
_SHARED = "query"


def split_rows(inputs: Values) -> list[Values]:
    """One query may stand for all the rows."""
    counts = {name: len(value) for name, value in inputs.items() if name != _SHARED or len(value) != 1}
    if len(set(counts.values())) > 1:
        raise InvalidInputError(f"the inputs must have the same number of rows, got {quote(counts)}")
    if (count := max(counts.values())) > MAX_ROWS:
        raise TooLargeError(f"the request has {count} rows, over the limit of {MAX_ROWS}")
    return [
        {name: value[at : at + 1] if name in counts else value for name, value in inputs.items()} for at in range(count)
    ]


def join_rows(method: MethodSpec, answers: Sequence[Values], outputs: Sequence[str]) -> Values:
    if not answers:
        specs = map(method.output, outputs)
        return {spec.name: np.empty((0, *(spec.shape or ())[1:]), spec.numpy_dtype) for spec in specs}
    return {name: np.concatenate([answer[name] for answer in answers]) for name in outputs}


def naming_the_row(error: Exception, index: int, count: int) -> Exception:
    is_the_rows_fault = count > 1 and isinstance(error, InvalidInputError | TooLargeError)
    return type(error)(f"row {index}: {error}") if is_the_rows_fault else error
