"""SGD and Adam. A step changes the weights in place, and may overwrite the gradients."""

import math

import numpy as np

from modelpool.runtime.tools.training.tail import Weights

_FIRST_DECAY, _SECOND_DECAY, _EPSILON = 0.9, 0.999, 1e-8


class Sgd:
    def __init__(self, weights: Weights, learning_rate: float) -> None:
        self._weights = weights
        self._rate = learning_rate

    def step(self, gradients: Weights) -> None:
        for name, weight in self._weights.items():
            weight -= self._rate * gradients[name]


class Adam:
    def __init__(self, weights: Weights, learning_rate: float) -> None:
        self._weights = weights
        self._rate = learning_rate
        self._steps = 0
        self._moments = {name: (np.zeros_like(weight), np.zeros_like(weight)) for name, weight in weights.items()}

    def step(self, gradients: Weights) -> None:
        self._steps += 1
        first_scale = (1 - _FIRST_DECAY) / (1 - _FIRST_DECAY**self._steps)
        second_scale = math.sqrt((1 - _SECOND_DECAY) / (1 - _SECOND_DECAY**self._steps))
        for name, weight in self._weights.items():
            # The moments are plain decayed sums, and one buffer is reused, since passes over memory are the cost.
            (first, second), work = self._moments[name], gradients[name]
            first *= _FIRST_DECAY
            first += work
            second *= _SECOND_DECAY
            second += np.square(work, out=work)
            np.sqrt(second, out=work)
            work += _EPSILON / second_scale
            np.divide(first, work, out=work)
            work *= self._rate * first_scale / second_scale
            weight -= work
