"""Labelled rows, checked against a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, quote, unknown
from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import conform, conform_all, flatten

ANSWERS = ("labels", "targets")


def with_any_rows(method: MethodSpec) -> MethodSpec:
    """Data has any number of rows, even for a model that takes a fixed number in each run."""
    for spec in method.required_inputs:
        if spec.kind != "tensor" or spec.shape == ():
            raise ConflictError(f"the model can't be trained, since its input {quote(spec.name)} has no rows")
    inputs = [replace(spec, shape=spec.shape and (-1, *spec.shape[1:])) for spec in method.required_inputs]
    return replace(method, inputs=tuple(inputs))


def fixed_rows(method: MethodSpec) -> int | None:
    return next((spec.shape[0] for spec in method.required_inputs if spec.shape and spec.shape[0] > 0), None)


@dataclass(frozen=True)
class Dataset:
    inputs: Values
    answers: Array
    has_labels: bool

    def __len__(self) -> int:
        return len(self.answers)

    @classmethod
    def of_arrays(cls, method: MethodSpec, arrays: Mapping[str, Array]) -> Self:
        if strangers := arrays.keys() - {*method.inputs_by_name, *ANSWERS}:
            raise InvalidInputError(unknown("array", min(strangers), [*method.inputs_by_name, *ANSWERS]))
        inputs = {name: array for name, array in arrays.items() if name in method.inputs_by_name}
        return cls.of(conform_all(method, inputs), {name: arrays[name] for name in arrays.keys() - inputs.keys()})

    @classmethod
    def of(cls, inputs: Values, answers: Mapping[str, Any]) -> Self:
        if len(answers) != 1:
            raise InvalidInputError('the data must have either "labels" (classes) or "targets" (numbers)')
        [(name, given)] = answers.items()
        array = _labels(given) if name == "labels" else conform(TensorSpec(name, "float64", None), given)
        for column, values in (name, array), *inputs.items():
            if not values.ndim:
                raise InvalidInputError(f"{quote(column)} is a single value; expected one entry for each row")
            if len(values) != len(array):
                raise InvalidInputError(f"{quote(column)} has {len(values)} rows, but {quote(name)} has {len(array)}")
            check_finite(quote(column), values)
        if len(array) < 2:
            raise InvalidInputError(f"training needs 2 rows or more, so that some are held out; got {len(array)}")
        return cls(inputs, array, name == "labels")


def check_finite(what: str, array: Array) -> None:
    # The extremes show any such value, with no second array of the data's size.
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0])
        raise InvalidInputError(f"{what} has a value that is not finite, {array[place]}, in row {place[0]}")


def _labels(given: Any) -> Array:
    if isinstance(given, np.ndarray):
        return given
    shape, items = flatten(TensorSpec("labels", "string", None), given)
    if wrong := [item for item in items if not isinstance(item, str | int | float)]:
        raise InvalidInputError(f'"labels" must hold numbers or strings, got {quote(wrong[0])}')
    return np.array(items, object).reshape(shape)
