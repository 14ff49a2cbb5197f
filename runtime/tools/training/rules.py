"""Each trainable ONNX operator's forward and backward functions.

`forward(attributes, *inputs)` gives the output. `backward(attributes, gradient, output, *inputs)` gives the gradients
of the first inputs; any inputs after those must be constants.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelpool.runtime.core.specs import Array
from modelpool.runtime.tools.training.activations import ACTIVATIONS, Attributes, log_softmax

RESHAPES = ("Identity", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
FLOAT_TYPES = {1: np.float32, 11: np.float64}


@dataclass(frozen=True)
class Rule:
    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Sequence[Any]]
    variables: int | None = 1
    """How many of its first inputs get a gradient. None for all."""


def _unbroadcast(gradient: Array, like: Array) -> Array:
    added = gradient.ndim - like.ndim
    axes = (*range(added), *(added + axis for axis, size in enumerate(like.shape) if size == 1))
    return np.reshape(gradient.sum(axes) if axes else gradient.copy(), like.shape)


def _dense(at: Attributes, x: Array, weights: Array, *bias: Array) -> Any:
    product = at.get("alpha", 1.0) * (x @ (weights.T if at.get("transB") else weights))
    return product + at.get("beta", 1.0) * bias[0] if bias else product


def _dense_backward(at: Attributes, gradient: Array, _: Array, x: Array, weights: Array, *bias: Array) -> list[Any]:
    scaled, rows = at.get("alpha", 1.0) * gradient.reshape(-1, gradient.shape[-1]), x.reshape(-1, x.shape[-1])
    to_x, to_weights = (
        (scaled @ weights, scaled.T @ rows) if at.get("transB") else (scaled @ weights.T, rows.T @ scaled)
    )
    return [to_x.reshape(x.shape), to_weights, *(_unbroadcast(at.get("beta", 1.0) * gradient, one) for one in bias)]


def _binary(name: str, function: Any, slopes: Callable[[Array, Array], tuple[Any, Any]]) -> Rule:
    def backward(_: Attributes, gradient: Array, __: Array, a: Array, b: Array) -> list[Array]:
        return [_unbroadcast(gradient * slope, one) for slope, one in zip(slopes(a, b), (a, b), strict=True)]

    return Rule(name, lambda _, a, b: function(a, b), backward, 2)


def _activation(operator: str) -> Rule:
    value, slope = ACTIVATIONS[operator]
    return Rule(operator.lower(), value, lambda at, gradient, y, x: [gradient * slope(at, x, y)])


def _clip(at: Attributes, x: Array, low: Array | None = None, high: Array | None = None) -> Any:
    return np.clip(x, at.get("min", -np.inf) if low is None else low, at.get("max", np.inf) if high is None else high)


def _by_channel(values: Array, x: Array) -> Array:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm_gain(at: Attributes, x: Array, scale: Array, variance: Array) -> Array:
    return _by_channel(scale / np.sqrt(variance + at.get("epsilon", 1e-5)), x)


def _batch_norm(at: Attributes, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Any:
    return (x - _by_channel(mean, x)) * _batch_norm_gain(at, x, scale, variance) + _by_channel(bias, x)


def _standardised(at: Attributes, x: Array) -> tuple[Array, Array, tuple[int, ...]]:
    axes = tuple(range(at.get("axis", -1) % x.ndim, x.ndim))
    spread = np.sqrt(x.var(axes, keepdims=True) + at.get("epsilon", 1e-5))
    return (x - x.mean(axes, keepdims=True)) / spread, spread, axes


def _layer_norm_backward(at: Attributes, gradient: Array, _: Array, x: Array, scale: Array, *__: Array) -> list[Any]:
    (standard, spread, axes), scaled = _standardised(at, x), gradient * scale
    shared = scaled.mean(axes, keepdims=True) + standard * (scaled * standard).mean(axes, keepdims=True)
    return [(scaled - shared) / spread]


def _split(at: Attributes, gradient: Array, _: Array, *parts: Array) -> list[Array]:
    return np.split(gradient, np.cumsum([part.shape[at["axis"]] for part in parts])[:-1], at["axis"])


DENSE = Rule("dense", _dense, _dense_backward)
# The trunk's first run gives each of these its "row_shape", however the file works that out.
_RESHAPE = Rule("reshape", lambda at, x: x.reshape(-1, *at["row_shape"]), lambda at, g, y, x: [g.reshape(x.shape)])
RULES = {
    **dict.fromkeys(("Gemm", "MatMul", "LinearClassifier", "LinearRegressor"), DENSE),
    **dict.fromkeys(RESHAPES, _RESHAPE),
    **{operator: _activation(operator) for operator in ACTIVATIONS},
    "Add": _binary("add", np.add, lambda a, b: (1, 1)),
    "Sub": _binary("subtract", np.subtract, lambda a, b: (1, -1)),
    "Mul": _binary("multiply", np.multiply, lambda a, b: (b, a)),
    "Div": _binary("divide", np.divide, lambda a, b: (1 / b, -a / b**2)),
    "Cast": Rule("cast", lambda at, x: x.astype(FLOAT_TYPES[at["to"]]), lambda at, g, y, x: [g]),
    "Clip": Rule("clip", _clip, lambda at, g, y, x, *_: [g * (x == y)]),
    "Concat": Rule("concatenate", lambda at, *parts: np.concatenate(parts, at["axis"]), _split, None),
    "Softmax": Rule(
        "softmax",
        lambda at, x: np.exp(log_softmax(x, at.get("axis", -1))),
        lambda at, g, y, x: [y * (g - (g * y).sum(at.get("axis", -1), keepdims=True))],
    ),
    "LogSoftmax": Rule(
        "log_softmax",
        lambda at, x: log_softmax(x, at.get("axis", -1)),
        lambda at, g, y, x: [g - np.exp(y) * g.sum(at.get("axis", -1), keepdims=True)],
    ),
    "BatchNormalization": Rule(
        "batch_norm",
        _batch_norm,
        lambda at, g, y, x, scale, bias, mean, variance: [g * _batch_norm_gain(at, x, scale, variance)],
    ),
    "LayerNormalization": Rule(
        "layer_norm", lambda at, x, scale, bias=0: _standardised(at, x)[0] * scale + bias, _layer_norm_backward
    ),
}
