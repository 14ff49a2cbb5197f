"""Runs made-up rows as an estimator loads, to find the types that it takes, or that it fails on every input."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from sklearn.exceptions import NotFittedError

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.faults import load_error, plain
from modelpool.runtime.engines.tabular.sklearn_inputs import EstimatorInputs, Flat
from modelpool.runtime.engines.tabular.unstated_types import agree

Run: TypeAlias = Callable[[Values], Values]

_MOST_COLUMNS_TRIED_ALONE = 32
_VARIED_ROWS = 64
_WRONG_COLUMNS = re.compile(r"has \d+ features, but|feature names should match|columns are missing|shape mismatch")
_TOO_FEW_PARTS = re.compile(
    r"^IndexError|^KeyError: [^a-z]*\d|Index\(\[\d|Length mismatch|same length as key|to unpack"
)


def find_types(inputs: EstimatorInputs, run: Run) -> Values | None:
    """Sets the first types with which made-up rows run, and returns those rows."""
    choices, errors, errors_if_empty = [*_choices(inputs)], list[BaseException](), list[BaseException]()
    for rows in (1, _VARIED_ROWS, 0):
        for choice in choices:
            inputs.set_types(*choice)
            try:
                run(example := inputs.made_up(rows))
            except InvalidInputError as error:
                (errors if rows else errors_if_empty).append(error.__cause__ or error)
            else:
                if rows and not _reads_the_header(inputs, run):
                    return example
    inputs.set_types(*choices[0])
    if len(errors) == 2 * len(choices):
        all_failed_empty = len(errors_if_empty) == len(choices)
        if fault := _fault_for_any_input(errors, errors_if_empty if all_failed_empty else []):
            raise load_error(f"it fails on every input, with {fault}", errors[0])
    return None


def allow_text(inputs: EstimatorInputs, example: Values | None, run: Run) -> Values | None:
    """Makes text of each untyped column that may have been text, since "007" can't be recovered from a number.

    Such a column takes numbers too. Returns the example, with text in those columns.
    """
    for column in (one for one in inputs.columns if one.is_untyped and one.is_guessed and "float" in one.dtype):
        if example is None:
            column.dtype = "string"
        elif text := _text_that_runs(column.name, example, run):
            column.dtype, example = "string", example | text
    return example


def _text_that_runs(name: str, example: Values, run: Run) -> Values | None:
    def filled(value: str | float) -> Values:
        return {name: np.full(len(example[name]), value, object if isinstance(value, str) else example[name].dtype)}

    for text in ("text", "31 January 2024"):
        if _answer(run, example | filled(text)):
            return filled(text)
    # Code that only turns text into a number answers both alike.
    if (as_text := _answer(run, example | filled("020.5"))) and not agree(
        as_text, _answer(run, example | filled(20.5))
    ):
        return filled("020.5")
    return None


def _choices(inputs: EstimatorInputs) -> Iterator[tuple[dict[str, str], Flat]]:
    """Nothing says what a user's own step takes, or that a step such as KMeans was fitted on float32."""
    dtypes = {one.name: one.dtype for one in inputs.columns}
    numbers = [one for one in inputs.columns if one.dtype == "float64" and not one.categories]
    guessed = [one.name for one in numbers if one.is_guessed and not one.is_unused]
    yield dtypes, None
    if numbers:
        yield dtypes | {one.name: "float32" for one in numbers}, None
    for dtype in ("string", "datetime") if guessed and inputs.is_named else ():
        for names in (*([name] for name in guessed[:_MOST_COLUMNS_TRIED_ALONE]), guessed):
            yield dtypes | dict.fromkeys(names, dtype), None
    if len(dtypes) == 1 and not inputs.has_width and (guessed or "string" in dtypes.values()):
        yield dict.fromkeys(dtypes, "string"), "array"
        yield dict.fromkeys(dtypes, "string"), "series"


def _reads_the_header(inputs: EstimatorInputs, run: Run) -> bool:
    """Looping over a DataFrame gives its columns' names, so a vectorizer finds one text in two rows."""
    if inputs.flat or inputs.has_width or len(inputs.columns) > 1:
        return False
    return any(len(output) == 1 for output in _answer(run, inputs.made_up(2)).values())


def _answer(run: Run, rows: Values) -> Values:
    """Empty if the rows don't run."""
    try:
        return run(rows)
    except InvalidInputError:
        return {}


def _fault_for_any_input(with_rows: Sequence[BaseException], without_rows: Sequence[BaseException]) -> str | None:
    """The errors are from every way of giving it a table that was tried, none of which ran."""
    if broken := next(filter(_is_broken_code, with_rows), None):
        return _worded(broken)
    # Where a step makes columns from the values, their number changes with the rows.
    if len(misfits := {_worded(error) for error in with_rows if _WRONG_COLUMNS.search(str(error))}) == 1:
        return misfits.pop()
    # An empty table has no value to object to, though a step that splits a text finds no parts in it.
    first, *others = {*map(_worded, (*with_rows, *without_rows))}
    return first if without_rows and not others and not _TOO_FEW_PARTS.search(first) else None


def _is_broken_code(error: BaseException) -> bool:
    if isinstance(error, NameError | ImportError | NotFittedError):
        return not isinstance(error, UnboundLocalError)  # which a value that no branch takes may cause
    return isinstance(error, AttributeError) and hasattr(error.obj, "fit")


def _worded(error: BaseException) -> str:
    return f"{type(error).__name__}: {plain(error)}"
