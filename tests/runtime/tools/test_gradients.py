"""Each rule's forward function against the engine, and its backward function against finite differences."""

import numpy as np
import pytest

from modelpool.runtime.tools.training.activations import ACTIVATIONS
from modelpool.runtime.tools.training.graph import Graph
from modelpool.runtime.tools.training.objectives import Objective
from modelpool.runtime.tools.training.plan import plans
from modelpool.runtime.tools.training.rules import RULES
from modelpool.runtime.tools.training.tail import Tail
from support import models

RANDOM = np.random.default_rng(0)
ROWS = np.arange(5)
CONSTANTS = {
    **{name: RANDOM.standard_normal(shape, np.float32) for name, shape in {"w": (3, 4), "m": (4, 4), "v": 4}.items()},
    "positive": np.float32([1, 2, 0.5, 3]),
    "one": np.float32(1),
    "axis": np.int64([1]),
    "shape": np.int64([-1, 2, 2]),
}
WEIGHTS = "coefficients = [0.5, -1.0, 2.0, 0.25, 1.0, 0.5, -0.5, 1.5], intercepts = [0.5, -0.25]"
# Each takes "a" from a first layer, and gives "b".
CASES = [
    *(f"b = {operator}(a)" for operator in (*ACTIVATIONS, "Identity", "Dropout", "Softmax", "LogSoftmax")),
    *(f"d = Softplus(a) b = {operator}(a, d)" for operator in ("Add", "Sub", "Mul", "Div")),
    'b = Gelu<approximate = "tanh">(a)',
    "b = LeakyRelu<alpha = 0.3>(a)",
    "b = Div(a, positive)",
    "b = Sub(one, a)",
    "b = Add(v, a)",
    'b = Clip(a, "", one)',
    "c = Cast<to = 11>(a) b = Cast<to = 1>(c)",
    "c = Tanh(a) b = Concat<axis = 1>(a, c, a)",
    "b = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(a, m, v)",
    "b = Gemm(a, m)",
    "c = Unsqueeze(a, axis) d = MatMul(c, m) b = Squeeze(d, axis)",
    "c = Reshape(a, shape) d = Softmax<axis = 1>(c) b = Flatten(d)",
    "b = BatchNormalization(a, v, v, v, positive)",
    "b = LayerNormalization(a, positive, v)",
    f"b = ai.onnx.ml.LinearRegressor<targets = 2, {WEIGHTS}>(a)",
    f"label, b = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1], {WEIGHTS}>(a)",
]


def differences(function, array, step=1e-6):
    slopes = np.zeros_like(array)
    for place in np.ndindex(array.shape):
        middle, sides = array[place], []
        for array[place] in (middle + step, middle - step):
            sides.append(function())
        array[place], slopes[place] = middle, (sides[0] - sides[1]) / (2 * step)
    return slopes


def test_every_rule_has_a_case():
    assert [name for name in RULES if not any(f"{name}(" in case or f"{name}<" in case for case in CASES)] == []


@pytest.mark.parametrize("case", CASES)
def test_a_rule(tmp_path, case):
    model = models.build(f"(float[N, 3] x) => (float[N, ?] y) {{ a = MatMul(x, w) {case} y = Tanh(b) }}", **CONSTANTS)
    [plan] = plans(Graph(models.save(model, tmp_path / "model.onnx")), None, None)
    assert len(plan.steps) == len(model.graph.node)
    for step in plan.steps.values():
        model.graph.output.add().name = step.output
    x = np.random.default_rng(1).standard_normal((5, 3), np.float32)
    expected = models.direct(model, {"x": x})
    for step in plan.steps.values():
        step.attributes["row_shape"] = expected[step.output].shape[1:]
        step.constants = {place: array.astype(np.float64) for place, array in step.constants.items()}
    tail = Tail(plan.steps.values())
    values = tail.forward({"x": x})
    np.testing.assert_allclose(values["b"], expected["b"], rtol=1e-4, atol=1e-5)

    direction = np.random.default_rng(2).standard_normal(values["y"].shape)
    gradients = tail.backward(values, "y", direction)
    step, tolerance = (1e-3, 1e-2) if "Cast" in case else (1e-6, 1e-6)  # which rounds to float32
    for key, weight in tail.weights.items():
        slopes = differences(lambda: (tail.forward({"x": x})["y"] * direction).sum(), weight, step)
        assert slopes.any()
        np.testing.assert_allclose(gradients[key], slopes, atol=tolerance)


@pytest.mark.parametrize("link", ["softmax", "sigmoid", None])
def test_a_loss(link):
    objective, output = Objective(np.eye(3)[ROWS % 3], link), np.random.default_rng(0).standard_normal((5, 3))
    slopes = differences(lambda: objective.loss(output, ROWS)[0], output)
    np.testing.assert_allclose(objective.loss(output, ROWS)[1], slopes, atol=1e-8)
