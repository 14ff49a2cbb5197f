"""One caller's values never change another's answer."""

import random

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from support import models
from support.server import serving

WIDTH = 4
WEIGHTS = {
    "w": np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32),
    "secret": np.float32(777),
    "far": np.float32(300),
    **{name: np.int64([value]) for name, value in {"rows": 0, "columns": 1, "back": -1, "first": -(2**62)}.items()},
    "zero": np.int64(0),
    "one": np.int64(1),
    "yes": np.bool_(True),
}
# Each turns `{a}`, of [N, 4], into `{b}`, which can be added to it.
ROW_WISE = [
    "{b} = Tanh({a})",
    "{b}s = Tanh({a}) {b} = MatMul({b}s, w)",
    "{b} = Softmax({a})",
    "{b} = ReduceMax({a}, columns)",
    "{b}s = Sigmoid({a}) {b} = CumSum({b}s, one)",
    "{b}t = Transpose({a}) {b}m = ReduceMin({b}t, rows) {b} = Transpose({b}m)",
    "{b} = Slice({a}, back, first, columns, back)",
]
CROSSING = {
    "ReduceMax": "{b} = ReduceMax({a})",
    "ReduceSum": "{b}t = Transpose({a}) {b}m = ReduceSum({b}t, columns) {b} = Transpose({b}m)",
    "CumSum": "{b} = CumSum({a}, zero)",
    "Slice": "{b} = Slice({a}, back, first, rows, back)",
    "TopK": "{b}k = Shape<end = 1>({a}) {b}, {b}i = TopK<axis = 0>({a}, {b}k)",
    "MatMul": "{b}t = Transpose({a}) {b}g = MatMul({b}t, {a}) {b} = ReduceMax({b}g)",
    "DynamicQuantize": "{b}q, {b}s, {b}z = DynamicQuantizeLinear({a}) {b} = DequantizeLinear({b}q, {b}s, {b}z)",
    "ReduceL1": "{b} = local.Total({a})",
    "ReduceL2": """{b}n = Size({a}) {b}c = Greater({b}n, zero) {b} = If({b}c) <
        then_branch = t () => (float[?, ?] {b}x) {{ {b}x = ReduceL2({a}) }},
        else_branch = e () => (float[?, ?] {b}y) {{ {b}y = Neg({a}) }}>""",
}
FUNCTION = '<domain: "local", opset_import: ["": 21]> Total (v) => (t) { t = ReduceL1(v) }'
# Each hides a step from ordinary values. The second hides it from every value that a probe might try.
MASKS = ["{m}o = Sub({a}, far) {m} = Relu({m}o)", "{m}e = Equal(x, secret) {m} = CastLike({m}e, x)"]
EXTREMES = [777, 500, -1e6, 1e30, 0, np.nan, np.inf]


def graph(steps):
    """`steps` are pairs of a step and its mask, if it has one. Each one's result is added to what came before."""
    lines = ["v0 = Identity(x)"]
    for index, (step, mask) in enumerate(steps):
        source = f"m{index}" if mask else f"v{index}"
        lines += [mask.format(a=f"v{index}", m=source), step.format(a=source, b=f"r{index}")]
        lines.append(f"v{index + 1} = Add(v{index}, r{index})")
    body = " ".join(lines)
    text = f"(float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ {body} y = Identity(v{len(steps)}) }}"
    return models.build(text + FUNCTION * ("local." in body), **WEIGHTS)


def random_graph(seed):
    choices = random.Random(seed)
    steps = [(choices.choice(ROW_WISE), "") for _ in range(choices.randint(1, 3))]
    if seed % 3:
        steps.insert(choices.randint(0, len(steps)), (choices.choice([*CROSSING.values()]), choices.choice(MASKS)))
    return graph(steps)


def ordinary(seed, count=12):
    numbers = np.random.default_rng(seed)
    return [{"x": numbers.random((numbers.integers(1, 3), WIDTH), np.float32)} for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    for seed in range(36):
        models.save(random_graph(seed), folder / f"random{seed}.onnx")
    for name, step in CROSSING.items():
        models.save(graph([(step, MASKS[1])]), folder / f"{name}.onnx")
    stabilised = "m = ReduceMax(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, columns) y = Div(e, s)"
    models.save(
        models.build(f"(float[N, 4] x) => (float[N, 4] y) {{ {stabilised} }}", **WEIGHTS), folder / "softmax.onnx"
    )
    offsets = "(float[N, 4] x, float[M, 4] offsets) => (float[N, 4] y) { s = ReduceSum(offsets) y = Add(x, s) }"
    models.save(models.build(offsets, offsets=np.zeros((1, 4), np.float32)), folder / "offsets.onnx")
    linear = models.save(models.dense(WIDTH), folder / "int8.onnx")
    (folder / "int8.toml").write_text('precision = "int8"')
    quantize_dynamic(linear, folder / "quantised.onnx")
    # Every row has the same range, so they are quantised alike together and alone.
    example = np.random.default_rng(0).permuted(np.tile(np.float32([0, 0.25, 0.5, 1]), (16, 1)), axis=1)
    for name in ("int8", "quantised"):
        np.savez(folder / f"{name}.example.npz", x=example)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--batching", "on") as server:
        yield server


def check_each_is_answered_as_if_alone(server, name, requests, alone):
    for _ in range(4):  # the first batches are always checked again
        server.at_once(name, ordinary(0, 4))
    for request, answer in zip(requests, server.at_once(name, requests), strict=True):
        np.testing.assert_allclose(np.array(answer["y"], np.float32), alone(request)["y"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(36))
def test_random_graphs(server, folder, seed):
    name, requests, choices = f"random{seed}", ordinary(seed), random.Random(seed)
    for value in (777, *choices.sample(EXTREMES, 2)):
        choices.choice(requests)["x"][0, choices.randrange(WIDTH)] = value
    check_each_is_answered_as_if_alone(server, name, requests, lambda one: models.direct(folder / f"{name}.onnx", one))
    assert (server.meta(name)["pool"]["largest_batch"] > 1) == (seed % 3 == 0)


@pytest.mark.parametrize("name", CROSSING)
def test_the_reason_names_the_node(server, name):
    pool = server.meta(name)["pool"]
    assert not pool["batching"]
    assert name in pool["batching_reason"]


@pytest.mark.parametrize("name", ["softmax", "int8", "quantised"])
def test_a_neighbour_with_large_values(server, name):
    requests = [*ordinary(1), {"x": np.full((1, WIDTH), 500, np.float32)}]
    check_each_is_answered_as_if_alone(server, name, requests, lambda one: server.outputs(name, one["x"].tolist()))
    assert "carries values across rows" in server.meta(name)["pool"]["batching_reason"]


def test_a_request_with_an_optional_input_runs_alone(server, folder):
    requests = [request | {"offsets": request["x"] + 1} for request in ordinary(2)]
    check_each_is_answered_as_if_alone(
        server, "offsets", requests, lambda one: models.direct(folder / "offsets.onnx", one)
    )
    assert server.meta("offsets")["pool"]["batching"]


def test_a_pipeline_with_string_columns_is_batched(tmp_path):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn import compose, linear_model, pipeline, preprocessing

    table = np.array([[town, age] for town in ("Oslo", "Lima", "Pune") for age in range(20, 26)], object)
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), [0]), (preprocessing.StandardScaler(), [1])
    )
    fitted = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(table, np.arange(18) % 6 > 2)
    types = [("town", StringTensorType([None, 1])), ("age", FloatTensorType([None, 1]))]
    path = models.save(to_onnx(fitted, initial_types=types), tmp_path / "m.onnx")
    np.savez(tmp_path / "m.example.npz", town=table[:, :1].astype(str), age=np.float32(table[:, 1:]))
    with serving(path, "--batching", "on") as server:
        assert "gave the same answers" in server.meta("m")["pool"]["batching_reason"]
