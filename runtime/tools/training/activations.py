"""Functions of one number. Each has a value, from `x`, and a slope, from `x` and the value `y`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from modelpool.runtime.core.specs import Array

Attributes: TypeAlias = Mapping[str, Any]
_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x: Array, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype).reshape(x.shape)


def _gelu_gate(at: Attributes, x: Array) -> Any:
    if at.get("approximate") == b"tanh":
        return (1 + np.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x**3))) / 2
    return (1 + _erf(x / math.sqrt(2))) / 2


def _gelu_slope(at: Attributes, x: Array, _: Array) -> Any:
    gate = _gelu_gate(at, x)
    if at.get("approximate") == b"tanh":
        return gate + x * 2 * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x**2)
    return gate + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _selu_constants(at: Attributes) -> tuple[float, float]:
    return at.get("alpha", 1.6732632), at.get("gamma", 1.0507010)


ACTIVATIONS: dict[str, tuple[Callable[[Attributes, Array], Any], Callable[[Attributes, Array, Array], Any]]] = {
    "Relu": (lambda at, x: np.maximum(x, 0), lambda at, x, y: x > 0),
    "Tanh": (lambda at, x: np.tanh(x), lambda at, x, y: 1 - y**2),
    "Sigmoid": (lambda at, x: sigmoid(x), lambda at, x, y: y * (1 - y)),
    "Softplus": (lambda at, x: np.logaddexp(0, x), lambda at, x, y: sigmoid(x)),
    "Erf": (lambda at, x: _erf(x), lambda at, x, y: 2 / math.sqrt(math.pi) * np.exp(-(x**2))),
    "Gelu": (lambda at, x: x * _gelu_gate(at, x), _gelu_slope),
    "LeakyRelu": (
        lambda at, x: np.where(x > 0, x, at.get("alpha", 0.01) * x),
        lambda at, x, y: np.where(x > 0, 1, at.get("alpha", 0.01)),
    ),
    "Elu": (
        lambda at, x: _elu(x, at.get("alpha", 1.0)),
        lambda at, x, y: np.where(x > 0, 1, y + at.get("alpha", 1.0)),
    ),
    "Selu": (
        lambda at, x: _selu_constants(at)[1] * _elu(x, _selu_constants(at)[0]),
        lambda at, x, y: np.where(x > 0, _selu_constants(at)[1], y + math.prod(_selu_constants(at))),
    ),
    "HardSigmoid": (
        lambda at, x: np.clip(at.get("alpha", 0.2) * x + at.get("beta", 0.5), 0, 1),
        lambda at, x, y: at.get("alpha", 0.2) * ((y > 0) & (y < 1)),
    ),
    "HardSwish": (
        lambda at, x: x * np.clip(x / 6 + 0.5, 0, 1),
        lambda at, x, y: np.where(abs(x) < 3, x / 3 + 0.5, x > 0),
    ),
}
