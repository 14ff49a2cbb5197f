"""Shows a graph's state tensors with their rows on the first axis, so that sessions can share a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.state_tensors import rows_first, state_tensors
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import Model, Runner


class RowsFirstModel(Model):
    """A recurrent layer's state is usually [layers, rows, features]. It owns the model."""

    def __init__(self, model: Model, method: MethodSpec, state: Mapping[str, str]) -> None:
        self._model, self._method, tensors = model, method.name, state_tensors(method, state)
        self._inputs = {one.spec.name: one.row_axis for one in tensors if one.row_axis}
        self._outputs = {one.output: one.row_axis for one in tensors if one.row_axis}
        shown = {one.spec.name: one.with_rows_first() for one in tensors}
        inputs = tuple(shown[one.name].spec if one.name in shown else one for one in method.inputs)
        outputs = tuple(
            rows_first(one, axis) if (axis := self._outputs.get(one.name)) else one for one in method.outputs
        )
        self.methods = {
            **model.methods,
            method.name: replace(method, inputs=inputs, outputs=outputs, state=(*shown.values(),)),
        }

    def runner(self) -> Runner:
        return _RowsFirstRunner(self, self._model.runner())

    def plan(self, method: str) -> list[Operator]:
        return self._model.plan(method)

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        return self._model.crossing(method, self.for_the_graph(method, fewer), self.for_the_graph(method, more))

    def scratch_bytes(self) -> int | None:
        return self._model.scratch_bytes()

    def shrink(self) -> None:
        self._model.shrink()

    def close(self) -> None:
        self._model.close()

    def for_the_graph(self, method: str, inputs: Values) -> Values:
        axes = self._inputs.items() if method == self._method else ()
        return inputs | {name: np.ascontiguousarray(np.moveaxis(inputs[name], 0, axis)) for name, axis in axes}

    def from_the_graph(self, method: str, outputs: Values) -> Values:
        axes = self._outputs.items() if method == self._method else ()
        return outputs | {name: np.moveaxis(outputs[name], axis, 0) for name, axis in axes if name in outputs}


class _RowsFirstRunner(Runner):
    def __init__(self, model: RowsFirstModel, runner: Runner) -> None:
        self._model, self._runner = model, runner

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        results = self._runner.run(method, self._model.for_the_graph(method, inputs), outputs)
        return self._model.from_the_graph(method, results)

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        results, profile = self._runner.trace(method, self._model.for_the_graph(method, inputs), outputs)
        return self._model.from_the_graph(method, results), profile

    def shrink(self) -> None:
        self._runner.shrink()

    def interrupt(self) -> None:
        self._runner.interrupt()

    def close(self) -> None:
        self._runner.close()
