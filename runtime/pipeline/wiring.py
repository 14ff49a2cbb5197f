"""Joins a pipeline's steps by the names of their values, and checks that they fit. It runs nothing."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from modelpool.runtime.core.errors import LoadError, NotFoundError, quote, unknown
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.specs import MethodSpec, TensorSpec
from modelpool.runtime.pipeline.definition import Definition, StepDefinition

METHOD = "predict"
_A_TYPO = 0.8


@dataclass(frozen=True)
class Wire:
    """One step. `reads` and `gives` have the pipeline's name for each of the method's own."""

    step: StepDefinition
    method: MethodSpec
    reads: dict[str, str]
    gives: dict[str, TensorSpec]
    needs: tuple[int, ...] = ()


@dataclass(frozen=True)
class Wiring:
    method: MethodSpec
    wires: list[Wire]
    """In an order in which they can run."""


def wire(definition: Definition, members: Sequence[ModelInfo]) -> Wiring:
    """`members` has each step's model."""
    wires = [*map(_ends, definition.step, members)]
    read = {name for one in wires for name in one.reads.values()}
    outputs = definition.outputs or [spec.name for one in wires for spec in one.gives.values() if spec.name not in read]
    givers: dict[str, tuple[int, TensorSpec]] = {}
    for index, one in enumerate(wires):
        for spec in one.gives.values():
            if spec.name in givers and (spec.name in read or spec.name in outputs):
                other = quote(wires[givers[spec.name][0]].step.name)
                raise _fault(one.step, f"step {other} gives {quote(spec.name)} too; rename one of them in its outputs")
            givers[spec.name] = index, spec
    inputs = _join(wires, givers, givers.keys() - read - set(definition.outputs or ()))
    ordered = _in_order(wires, givers)
    if lost := [name for name in outputs if name not in givers and name not in inputs]:
        raise LoadError(f"outputs: {unknown('value', lost[0], givers)}")
    if not outputs:
        raise LoadError("it has no outputs that are known; list them in a step's outputs")
    specs = tuple(givers[name][1] if name in givers else inputs[name] for name in dict.fromkeys(outputs))
    return Wiring(MethodSpec(METHOD, tuple(inputs.values()), specs, is_open_ended=True), ordered)


def _ends(step: StepDefinition, member: ModelInfo) -> Wire:
    try:
        method = member.method(step.method, step.inputs.keys)
    except NotFoundError as error:
        raise _fault(step, str(error)) from None
    if method.keeps_state or method.lists_results:
        raise _fault(step, f"it {'keeps state' if method.keeps_state else 'yields'}, which a pipeline's step can't")
    if strange := [name for name in step.inputs if name not in method.inputs_by_name]:
        raise _fault(step, unknown("input", strange[0], method.inputs_by_name))
    # A handler may give more than its trial run showed.
    for name in (unlisted := [name for name in step.outputs if name not in method.output_names]):
        if not method.is_open_ended or difflib.get_close_matches(name, method.output_names, 1, _A_TYPO):
            raise _fault(step, unknown("output", name, method.output_names))
    specs = [*method.outputs, *map(method.output, unlisted)]
    gives = {spec.name: replace(spec, name=step.outputs.get(spec.name, spec.name)) for spec in specs}
    return Wire(step, method, {spec.name: step.inputs.get(spec.name, spec.name) for spec in method.inputs}, gives)


def _join(wires: list[Wire], givers: dict[str, tuple[int, TensorSpec]], unread: set[str]) -> dict[str, TensorSpec]:
    """The values that no step gives, which are the pipeline's inputs."""
    inputs: dict[str, TensorSpec] = {}
    for one in wires:
        for own, name in one.reads.items():
            taken = one.method.input(own)
            if (
                name not in givers
                and own in one.step.inputs
                and (near := difflib.get_close_matches(name, unread, 1, _A_TYPO))
            ):
                raise _fault(one.step, f"no step gives {quote(name)}; did you mean {quote(near[0])}?")
            given = givers[name][1] if name in givers else inputs.get(name)
            if given and not taken.unused and not given.unused and not _fits(given, taken):
                raise _fault(
                    one.step,
                    f"its input {quote(own)} takes {_described(taken)}, but {quote(name)} is {_described(given)}",
                )
            if name not in givers:
                inputs[name] = _for_both(inputs.get(name), replace(taken, name=name))
    return inputs


def _for_both(first: TensorSpec | None, second: TensorSpec) -> TensorSpec:
    """An input that two steps read is rounded by neither on the other's behalf."""
    if first is None or first.unused or second.unused:
        return first if first and second.unused else second
    wider = max(first, second, key=lambda spec: spec.numpy_dtype.itemsize)
    return replace(wider, optional=first.optional and second.optional)


def _in_order(wires: list[Wire], givers: dict[str, tuple[int, TensorSpec]]) -> list[Wire]:
    needs = {at: {givers[name][0] for name in one.reads.values() if name in givers} for at, one in enumerate(wires)}
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        ring = " -> ".join(quote(wires[at].step.name) for at in error.args[1])
        raise LoadError(f"these steps wait for each other: {ring}; give the values names of their own") from None
    return [replace(wires[at], needs=tuple(map(order.index, needs[at]))) for at in order]


def _fits(given: TensorSpec, taken: TensorSpec) -> bool:
    """What can't be told yet passes. Each run's values are checked again."""
    if "json" in (given.kind, taken.kind):
        return True
    source, target = given.numpy_dtype.kind, taken.numpy_dtype.kind
    if source in "fViu":
        types_fit = target in ("fV" if source in "fV" else "fViu")
    else:
        types_fit = (
            given.dtype == taken.dtype
            or (source == "b" and taken.nullable)
            or (taken.dtype == "bytes" and source == "O")
        )
    if not types_fit or (shape := given.tensor_shape) is None or taken.shape is None:
        return types_fit
    return len(shape) == len(taken.shape) and all(
        -1 in pair or pair[0] == pair[1] for pair in zip(shape, taken.shape, strict=True)
    )


def _described(spec: TensorSpec) -> str:
    return f"{spec.dtype} {'of any shape' if spec.tensor_shape is None else list(spec.tensor_shape)}"


def _fault(step: StepDefinition, problem: str) -> LoadError:
    return LoadError(f"step {quote(step.name)}: {problem}")
