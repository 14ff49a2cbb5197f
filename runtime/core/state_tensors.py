"""The tensors of a graph that takes its state as inputs, and returns the next state as outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from modelpool.runtime.core.errors import LoadError, quote, unknown
from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values


@dataclass(frozen=True)
class StateTensor:
    spec: TensorSpec
    output: str
    """The one that gives its next value."""
    sizes: Mapping[int, tuple[str, int]]
    """The input and axis whose size each free axis has. One that follows no input starts empty, as a cache does."""

    @property
    def row_axis(self) -> int | None:
        return next((axis for axis, (_, its_axis) in self.sizes.items() if its_axis == 0), None)

    def zeros(self, inputs: Values) -> Array:
        shape = [max(0, size) for size in self.spec.shape or ()]
        for axis, (name, its_axis) in self.sizes.items():
            shape[axis] = inputs[name].shape[its_axis]
        return np.zeros(shape, self.spec.numpy_dtype)

    def with_rows_first(self) -> "StateTensor":
        if not self.row_axis:
            return self
        order = sorted(range(len(self.spec.shape or ())), key=lambda axis: axis != self.row_axis)
        sizes = {order.index(axis): source for axis, source in self.sizes.items()}
        return StateTensor(rows_first(self.spec, self.row_axis), self.output, sizes)


def rows_first(spec: TensorSpec, axis: int) -> TensorSpec:
    def moved(values: tuple) -> tuple:  # type: ignore[type-arg]
        return values and (values[axis], *values[:axis], *values[axis + 1 :])

    return replace(spec, **{name: moved(getattr(spec, name)) for name in ("shape", "axes", "max_shape")})  # type: ignore[arg-type]


def state_tensors(method: MethodSpec, outputs: Mapping[str, str]) -> tuple[StateTensor, ...]:
    """`outputs` is the setting `state`: for each input, the output that gives its next value."""
    sent, tensors = [spec for spec in method.required_inputs if spec.name not in outputs], []
    for name, output in outputs.items():
        for kind, one, known in (("input", name, method.inputs_by_name), ("output", output, method.outputs_by_name)):
            if one not in known:
                raise LoadError(f"its setting `state` names an {unknown(kind, one, known)}")
        spec, given = method.input(name), method.output(output)
        if spec.kind != "tensor" or spec.shape is None or spec.numpy_dtype.hasobject:
            raise LoadError(f"the state {quote(name)} must be numbers with a known rank, so that it can start as zeros")
        if given.dtype != spec.dtype or len(spec.shape if given.shape is None else given.shape) != len(spec.shape):
            raise LoadError(f"the output {quote(output)} can't be the next {quote(name)}: its type or rank differs")
        tensors.append(StateTensor(replace(spec, optional=False), output, _sizes(spec, sent)))
    if set(method.output_names) <= set(outputs.values()):
        raise LoadError("its setting `state` takes every output, which would leave callers none")
    return tuple(tensors)


def _sizes(spec: TensorSpec, sent: list[TensorSpec]) -> dict[int, tuple[str, int]]:
    """An axis follows the input's axis of its name. If no names match, the first free one follows the rows."""
    named = {name: (one.name, axis) for one in reversed(sent) for axis, name in enumerate(one.axes or ()) if name}
    free = [axis for axis, size in enumerate(spec.shape or ()) if size < 0]
    sizes = {axis: named[name] for axis in free if spec.axes and (name := spec.axes[axis]) in named}
    with_rows = [one.name for one in sent if one.shape and one.shape[0] < 0]
    return {free[0]: (with_rows[0], 0)} if free and with_rows and not sizes else sizes
