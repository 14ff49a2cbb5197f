"""Shows by behaviour that a method keeps nothing from one run to the next."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError
from modelpool.runtime.core.sameness import same
from modelpool.runtime.core.specs import MethodSpec, Values


def remembers(run: Callable[[Values], Values], method: MethodSpec, inputs: Values) -> bool:
    """Whether the inputs give another answer once other values have run."""
    answer = run(inputs)
    other = {
        name: value if method.input(name).constant is not None else _changed(value) for name, value in inputs.items()
    }
    with suppress(InvalidInputError, TooLargeError):
        run(other)
    return not all(same(value, answer[name]) for name, value in run(inputs).items())


def _changed(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return value
    if value.dtype.kind in "iub":
        return np.asarray(value == 0).astype(value.dtype)  # 0 and 1 are valid as a mask and as an index
    with np.errstate(over="ignore"):
        return np.asarray(np.abs(value) + 1).astype(value.dtype)
