"""Set a Predictor's inputs and read its outputs one at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, quote
from modelpool.runtime.core.specs import Array, TensorSpec
from modelpool.runtime.core.values import conform


class InputHandle:
    """Holds one input from run to run. It belongs to its Predictor, and is closed with it."""

    def __init__(self, spec: TensorSpec, check_open: Callable[[], object]) -> None:
        self.spec = spec
        self._check_open = check_open
        self._value: Any = None

    def set(self, value: Any) -> None:
        """An array that is already of the right type is not copied, so later changes to it reach the next run."""
        self._check_open()
        self._value = conform(self.spec, value)


class OutputHandle:
    """Holds one output of the last run. It belongs to its Predictor, and is closed with it."""

    def __init__(self, spec: TensorSpec, check_open: Callable[[], object]) -> None:
        self.spec = spec
        self._check_open = check_open
        self._value: Any = None
        self._target: Array | None = None

    def get(self) -> Any:
        self._check_open()
        if self._value is None:
            raise ConflictError(f"output {quote(self.spec.name)} has no value: no run has produced one")
        return self._value

    def bind(self, array: Array | None) -> None:
        """Have each run write this output into the caller's array, which must match it exactly. None unbinds."""
        self._check_open()
        if array is not None and (array.dtype != self.spec.numpy_dtype or not array.flags.writeable):
            got = array.dtype.name if array.flags.writeable else "a read-only one"
            raise InvalidInputError(f"output {quote(self.spec.name)}: expected a {self.spec.dtype} array, got {got}")
        self._target = array

    def _deliver(self, value: Any) -> Any:
        if self._target is not None:
            result = self.spec.as_tensor(value)
            if result.shape != self._target.shape:
                shapes = f"the bound array has shape {list(self._target.shape)}, the result {list(result.shape)}"
                raise InvalidInputError(f"output {quote(self.spec.name)}: {shapes}")
            np.copyto(self._target, result)
            value = self._target
        self._value = value
        return value
