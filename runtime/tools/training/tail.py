"""Runs a plan's steps forwards and backwards, in numpy."""

from collections.abc import Iterable
from typing import TypeAlias

from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.tools.training.plan import Step

Weights: TypeAlias = dict[tuple[int, int], Array]
"""By an operator's index, and an input's position."""


class Tail:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = list(steps)
        self.weights: Weights = {}
        """The steps' own arrays, for an optimizer to change in place."""
        for step in self._steps:
            for place in step.trained:
                self.weights[step.index, place] = step.constants[place] = step.constants[place].copy()

    def forward(self, features: Values) -> Values:
        values = dict(features)
        for step in self._steps:
            values[step.output] = step.rule.forward(step.attributes, *step.arguments(values))
        return values

    def backward(self, values: Values, end: str, gradient: Array) -> Weights:
        """The weights' gradients, from that of the value named `end`."""
        flowing, found = {end: gradient}, {}
        for step in reversed(self._steps):
            if step.output not in flowing:
                continue
            output, arguments = values[step.output], step.arguments(values)
            arriving = flowing.pop(step.output).astype(output.dtype, copy=False)
            for place, slope in enumerate(step.rule.backward(step.attributes, arriving, output, *arguments)):
                if place in step.trained:
                    found[step.index, place] = slope
                elif place not in step.constants:
                    flowing[step.inputs[place]] = flowing.get(step.inputs[place], 0) + slope
        return found
