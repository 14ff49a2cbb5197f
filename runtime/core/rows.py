"""Takes a request apart into rows that are answered one by one, and puts the answers together again."""

from collections.abc import Collection, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote
from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values

MAX_ROWS = 16_384


def split_rows(method: MethodSpec, inputs: Values) -> list[Values]:
    """Every row gets the scalars, and any input with just one row, such as a query."""
    lists = [spec.name for spec in method.inputs if spec.is_for_all_rows]
    counts = {
        name: len(value) for name, value in inputs.items() if name not in lists and value.shape[:1] not in ((), (1,))
    }
    if len(set(counts.values())) > 1:
        raise InvalidInputError(f"the inputs must have the same number of rows, or one, got {quote(counts)}")
    if (count := max(counts.values(), default=1)) > MAX_ROWS:
        raise TooLargeError(f"the request has {count} rows, over the limit of {MAX_ROWS}; send it in parts")
    return [
        {name: value[at : at + 1] if name in counts else value for name, value in inputs.items()} for at in range(count)
    ]


def slice_rows(values: Values, rows: Sequence[int]) -> list[Values]:
    """Each request's own rows of the values that several share."""
    items = list(values.items())
    return [{name: value[start:end] for name, value in items} for start, end in pairwise(accumulate(rows, initial=0))]


def join_rows(method: MethodSpec, answers: Sequence[Values], outputs: Sequence[str]) -> Values:
    if not answers:
        return {name: _no_rows(method.output(name)) for name in outputs}
    columns = {name: [answer[name] for answer in answers] for name in outputs}
    return {name: [*chain(*rows)] if type(rows[0]) is list else np.concatenate(rows) for name, rows in columns.items()}


def _no_rows(spec: TensorSpec) -> Array | list[object]:
    return [] if spec.kind == "json" else np.empty([max(0, size) for size in spec.shape or (0,)], spec.numpy_dtype)


def naming_the_row(error: Exception, index: int, count: int) -> Exception:
    is_the_rows_fault = count > 1 and isinstance(error, InvalidInputError | TooLargeError)
    return type(error)(f"row {index}: {error}") if is_the_rows_fault else error


def spread(name: str, array: Array, classes: Sequence[object] | None, beside: Collection[str]) -> dict[str, Array]:
    """An output as a table's columns. Several values a row get one each, named by its class or else by its number."""
    if array.ndim not in (1, 2):
        raise InvalidInputError(
            f"output {quote(name)} has the shape {list(array.shape)}, which a table can't hold; leave it out of outputs"
        )
    if array.ndim == 1 or (array.shape[1] == 1 and not classes):
        columns = {name: array.ravel()}
    else:
        columns = {f"{name}_{label}": array[:, at] for at, label in enumerate(classes or range(array.shape[1]))}
    if clashes := [column for column in columns if column in beside]:
        raise InvalidInputError(f"the reply would have the column {quote(clashes[0])} twice; keep or ask for only one")
    return columns
