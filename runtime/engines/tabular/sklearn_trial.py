"""Tells an estimator that fails on every input from one that our made-up rows merely don't suit."""

import re
from collections.abc import Sequence

from sklearn.exceptions import NotFittedError

from modelpool.runtime.engines.faults import plain

_WRONG_COLUMNS = re.compile(r"has \d+ features, but|feature names should match|columns are missing|shape mismatch")
_TOO_FEW_PARTS = re.compile(
    r"^IndexError|^KeyError: [^a-z]*\d|Index\(\[\d|Length mismatch|same length as key|to unpack"
)


def fault_for_any_input(with_rows: Sequence[BaseException], without_rows: Sequence[BaseException]) -> str | None:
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
