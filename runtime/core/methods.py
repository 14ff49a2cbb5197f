"""Which method a request that names none is meant for."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, NotFoundError, unknown
from modelpool.runtime.core.specs import MethodSpec

Given: TypeAlias = frozenset[str] | Literal["string", "bytes", "number"]
"""The inputs' names or, for a bare input, what it holds."""

_TASKS_INPUTS = {"text", "image", "query"}


def choose_method(
    methods: Mapping[str, MethodSpec], default: MethodSpec, given: Given, refusal: str | None
) -> MethodSpec:
    """The default, unless the inputs fit exactly one other. `refusal` says why the model has no task."""
    # A caller who meant a handler must not get the bare model's answer.
    if _fits(default, given) or (default.is_open_ended and isinstance(given, str)):
        return default
    if len(fitting := [method for method in methods.values() if _fits(method, given)]) == 1:
        return fitting[0]
    if (
        refusal
        and (given != "number" if isinstance(given, str) else given & _TASKS_INPUTS)
        and not default.is_open_ended
    ):
        raise InvalidInputError(f"the model takes only tensors, since {refusal}")
    if isinstance(given, str):
        return default
    # The one that comes nearest gives the most useful error.
    return max((default, *methods.values()), key=lambda method: len(given & method.inputs_by_name.keys()))


def no_such_method(name: str, methods: Mapping[str, MethodSpec], refusal: str | None) -> NotFoundError:
    return NotFoundError(unknown("method", name, methods) + (f". It has no task, since {refusal}" if refusal else ""))


def given_in(inputs: Any) -> Given:
    """Of inputs as Python's own types."""
    if isinstance(inputs, Mapping) and inputs.keys() != {"b64"}:
        return frozenset(inputs)
    while isinstance(inputs, list | tuple) and inputs:
        inputs = inputs[0]
    if isinstance(inputs, np.ndarray) and inputs.size:
        inputs = inputs.flat[0]
    return "string" if isinstance(inputs, str | Mapping) else "bytes" if isinstance(inputs, bytes) else "number"


def _fits(method: MethodSpec, given: Given) -> bool:
    if not isinstance(given, str):
        return method.inputs_by_name.keys() >= given >= {spec.name for spec in method.required_inputs}
    if len(specs := method.required_inputs or method.inputs) != 1:
        return False
    # JSON spells bytes as a string.
    return specs[0].dtype in (given, "bytes") if given != "number" else specs[0].dtype not in ("string", "bytes")
