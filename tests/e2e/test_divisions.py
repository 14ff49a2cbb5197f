"""An integer division that overflows, or is by zero, fails its own request and no other."""

import numpy as np
import onnx
import pytest

from modelpool.runtime import InvalidInputError, LoadError, Tracer, load
from modelpool.runtime.engines.crossings import FEWER_ROWS, MORE_ROWS
from modelpool.runtime.engines.onnx.divisions import with_checks
from support.models import build, direct, save
from support.server import assert_error, serving

_DIVIDE = '<domain: "local", opset_import: ["": 21]> divide (p, q) => (r) { r = Div(p, q) }'
BODIES = {
    "plain": "{ y = Div(a, b) }",
    "constant": "{ y = Div(a, minus) }",
    "computed": "{ size = Abs(b)  sign = Neg(size)  y = Div(a, sign) }",
    "default": "{ y = Div(a, b) }",
    "external": "{ y = Div(a, minus) }",
    "unimported": "{ y = Div(a, b)  f = Cast<to = 1>(a)  g = com.microsoft.Gelu(f) }",
    "old": "{ y = Div(a, b) }",
    "branch": """{ n = Size(a)  some = Cast<to = 9>(n)
        y = If(some) <then_branch = t () => (T[N] q) { q = Div(a, b) },
            else_branch = e () => (T[N] q) { q = Neg(a) }> }""",
    "loop": """{ once = Constant<value_int = 1>()
        y = Loop(once, "", a)
            <body = l (int64 i, bool c, T[N] v) => (bool d, T[N] w) { d = Identity(c) w = Div(v, b) }> }""",
    "function": """{ f = Cast<to = 1>(a)  g = Cast<to = 1>(b)  z = local.divide(f, g)
        same = local.divide(a, one)  y = local.divide(same, b) }"""
    + _DIVIDE,
}
WRAPPING = {
    "constants": """{ p = Constant<value = int32 {256}>()  r = Constant<value = int32 {255}>()
        x = Constant<value = int32 {257}>()  q = Mul(p, p)  s = Mul(q, r)  v = Add(s, r)
        k = Mul(v, x)  y = Div(a, k) }""",
    "sizes": """{ n = Size(b)  s = Cast<to = 6>(n)  f = Constant<value = int32[4] {3, 5, 17, 257}>()
        p = Constant<value = int32 {256}>()  q = Mul(p, p)  r = Add(q, s)  g = ReduceProd(f)
        k = Mul(r, g)  y = Div(a, k) }""",
    "narrowed": """{ h = Constant<value_ints = [0, 4294967295]>()  e = ConstantOfShape(h)  s = Shape<start = 1>(e)
        k = Cast<to = 6>(s)  y = Div(a, k) }""",
}
CASES = [(kind, dtype) for kind in BODIES for dtype in ("int32", "int64")]


def model(kind, dtype, body=None):
    text = f"(T[N] a, T[N] b) => (T[N] y) {body or BODIES[kind]}".replace("T[", f"{dtype}[")
    weights = {"minus": np.array(-1, dtype), "one": np.array(1, dtype)}
    built = build(text, **weights, **({"b": np.array([2], dtype)} if kind == "default" else {}))
    if kind == "old":
        built.opset_import[0].version = 7
    return built


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("divisions")
    for kind, dtype in CASES:
        apart = {"save_as_external_data": True, "size_threshold": 0} if kind == "external" else {}
        save(model(kind, dtype), home / f"{kind}-{dtype}/model.onnx", **apart)
    for dtype in ("int32", "int64"):
        save(model("mod", dtype, "{ y = Mod(a, b) }"), home / f"mod-{dtype}/model.onnx")
        save(model("fused", dtype, "{ r = Div(one, b)  y = Mul(r, a) }"), home / f"fused-{dtype}/model.onnx")
    for kind, body in WRAPPING.items():
        save(model(kind, "int32", body), home / f"{kind}/model.onnx")
    return home


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--batching", "on") as server:
        yield server


@pytest.mark.parametrize(("kind", "dtype"), CASES)
def test_only_the_request_that_overflows_fails(server, kind, dtype):
    least, name = int(np.iinfo(dtype).min), f"{kind}-{dtype}"
    good = {"a": [least + 1, 7, 0, -9, -(2**31) + (dtype == "int32")], "b": [-1, 2, -1, 4, -1]}
    expected = direct(model(kind, dtype), {key: np.array(value, dtype) for key, value in good.items()})["y"].tolist()
    before, bad, after = server.at_once(name, [good, {"a": [5, least], "b": [1, -1]}, good])
    assert before == after == {"y": expected}
    assert "divides the smallest integer by -1" in bad["error"]
    assert server.outputs(name, {"a": [], "b": []}) == {"y": []}


@pytest.mark.parametrize("kind", WRAPPING)
def test_a_divisor_that_wraps_round_to_minus_one_is_checked(server, kind):
    good = {"a": np.array([7], np.int32), "b": np.array([1], np.int32)}
    assert direct(model(kind, "int32", WRAPPING[kind]), good)["y"].tolist() == [-7]
    assert server.outputs(kind, {"a": [7], "b": [1]}) == {"y": [-7]}
    assert_error(server.predict(kind, {"a": [-(2**31)], "b": [1]}), 400, "divides the smallest integer by -1")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_zero_remainders_and_fused_divisions(server, dtype):
    least = int(np.iinfo(dtype).min)
    for kind in ("plain", "mod", "function", "loop"):
        assert_error(server.predict(f"{kind}-{dtype}", {"a": [1], "b": [0]}), 400, "by zero")
    assert server.outputs(f"mod-{dtype}", {"a": [least], "b": [-1]}) == {"y": [0]}
    assert server.outputs(f"plain-{dtype}", {"a": [least, 3], "b": [2, -1]}) == {"y": [least // 2, -3]}
    assert server.outputs(f"fused-{dtype}", {"a": [least], "b": [-1]}) == {"y": [least]}  # a product wraps round


def test_a_checked_model_still_batches_and_shows_only_its_own_operators(folder):
    with load(folder / "plain-int64/model.onnx") as program:
        fewer, more = ({name: np.arange(rows, 0, -1) for name in "ab"} for rows in (FEWER_ROWS, MORE_ROWS))
        assert program._open_model().crossing("forward", fewer, more) is None
        program.predictor().run(more, tracer=(tracer := Tracer()))
        for operators in (program.uncosted_plan(), tracer.traces[0].operators):
            assert [(one.operator_name, one.output_names) for one in operators] == [("Div", ["y"])]


@pytest.mark.parametrize("kind", ["plain", "external", "function"])
def test_with_no_load_cache(folder, kind):
    with load(folder / f"{kind}-int64/model.onnx", cache_dir=None) as program, pytest.raises(InvalidInputError):
        program.predictor().run({"a": np.array([-(2**63)]), "b": np.array([-1])})


def test_constants_that_overflow_end_no_process(tmp_path):
    built = build("(int64[N] a) => (int64[N] y) { q = Div(k, m)  y = Add(a, q) }", k=-(2**63), m=-1)
    with pytest.raises((LoadError, InvalidInputError), match="smallest integer"):
        load(save(built, tmp_path / "m.onnx")).predictor().run({"a": np.array([1])})


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Div(a, one) }",
        "{ k = Constant<value_ints = [-2]>()  y = Div(a, k) }",
        "{ s = Shape(b)  d = Max(s, one)  y = Div(a, d) }",
        "{ f = Cast<to = 1>(a)  g = Tanh(f)  h = Exp(f)  q = Div(g, h)  y = Cast<to = 7>(q) }",
        "{ y = local.divide(a, one) }" + _DIVIDE,
    ],
)
def test_divisions_that_cannot_overflow_are_left_alone(body):
    onnx.checker.check_model(built := model("", "int64", body))
    assert with_checks(built.SerializeToString()) is None
