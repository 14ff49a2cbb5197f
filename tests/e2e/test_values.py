import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import models
from support.arrays import assert_same_bits, matrices, numpy_type
from support.server import assert_error, npy, npz

NPY = {"content-type": "application/x-npy"}
NPZ = {"content-type": "application/x-npz"}
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")


def refuse_bare_token(token):
    raise AssertionError(f"{token} is not JSON")


@pytest.mark.parametrize("dtype", models.ELEMENT_TYPES)
@given(data=st.data())
def test_json_round_trips_every_type(server, dtype, data):
    sent = data.draw(matrices(dtype))
    reply = server.post(f"/models/{dtype}/predict", content=json.dumps({"inputs": sent.tolist()}))
    written = json.loads(reply.text, parse_constant=refuse_bare_token)["outputs"]["y"]
    assert_same_bits(np.array(written, np.float64 if "float" in dtype else object).astype(numpy_type(dtype)), sent)


@pytest.mark.parametrize("dtype", models.ELEMENT_TYPES)
@given(data=st.data())
def test_npy_round_trips_every_type(server, dtype, data):
    sent = data.draw(matrices(dtype))
    body = npy(sent.astype({"string": str, "bfloat16": np.float32}.get(dtype, dtype)))
    reply = server.post(f"/models/{dtype}/predict", content=body, headers=NPY | {"accept": "application/x-npz"})
    assert_same_bits(np.load(io.BytesIO(reply.content))["y"].astype(numpy_type(dtype)), sent)


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("float32", "[[0.1, 1, 1e-50]]", "[[0.1,1.0,0.0]]"),
        ("float32", '[["NaN", "-Infinity", Infinity, 0.1]]', '[["NaN","-Infinity","Infinity",0.1]]'),
        ("float64", "[[123456789012345678901234]]", "[[1.2345678901234569e+23]]"),
        ("float32", "[]", "[]"),
        ("float32", "[[], []]", "[[],[]]"),
        ("int64", "[[9007199254740993, 1.0]]", "[[9007199254740993,1]]"),
        ("uint64", "[[18446744073709551615]]", "[[18446744073709551615]]"),
        ("float16", "[[0.5]]", "[[0.5]]"),
        ("bfloat16", "[[0.5]]", "[[0.5]]"),
        ("string", '[["null", "[", "a\\u0000"]]', '[["null","[","a\\u0000"]]'),
        ("log", "[[-1, 0, 1]]", '[["NaN","-Infinity",0.0]]'),
        ("scalar", "3", "3.0"),
        ("scalar", '"NaN"', '"NaN"'),
    ],
)
def test_exact_values(server, model, inputs, expected):
    reply = server.post(f"/models/{model}/predict", content=f'{{"inputs": {inputs}}}')
    assert reply.text == f'{{"model":"{model}","version":"1","outputs":{{"y":{expected}}}}}'


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        ("int64", "[[1.5]]", "expected int64 values, got 1.5"),
        ("int64", "[[9007199254740993.0]]", "lost digits"),
        ("int64", "[[9223372036854775808]]", "out of range for int64"),
        ("int64", "[[true]]", "got true"),
        ("int32", "[[NaN]]", "got NaN"),
        ("uint8", "[[300]]", "300 is out of range for uint8"),
        ("uint8", "[[-1]]", "-1 is out of range"),
        ("float16", "[[70000]]", "out of range for float16"),
        ("bfloat16", "[[1e39]]", "out of range for bfloat16"),
        ("float32", "[[1e39]]", "out of range for float32"),
        ("float64", "[[1e400]]", "out of range for float64"),
        ("float32", "[[null]]", "got null"),
        ("float32", '[["2"]]', 'got "2"'),
        ("float32", "[[1, 2], [3]]", "ragged"),
        ("float32", "[[1, 2], [3], [4, 5, 6]]", "ragged"),
        ("float32", "[[1, [2]]]", "ragged"),
        ("float32", "[[1, 2], [[], [3, 4]]]", "ragged"),
        ("float32", "[[1], 2]", "ragged"),
        ("float32", "[" * 40 + "1" + "]" * 40, "nested"),
        ("float32", "[" * 1000 + "1" + "]" * 1000, "nested"),
        ("float32", "[" * 9000 + "1" + "]" * 9000, "nested"),
        ("float32", "[1]", 'input "x": expected shape [-1, -1], got [1]'),
        ("bool", "[[1]]", "expected bool"),
        ("string", "[[1]]", "expected string"),
        ("string", '[["\\ud800"]]', "surrogate"),
        ("scalar", "[3]", "expected shape [], got [1]"),
        ("lookup", "[99]", "the model rejected the input"),
        ("lookup", '{"Index": [1]}', 'unknown input "Index"; did you mean "index"?'),
        ("lookup", '{"index": [1], "index": [2]}', "given twice"),
        ("two_inputs", "[[1, 2]]", "takes 2 inputs by name"),
        ("two_inputs", '{"a": [[1, 2]]}', 'input "b": missing'),
    ],
    ids=lambda text: text[:24],
)
def test_wrong_values(server, model, inputs, cause):
    reply = server.post(f"/models/{model}/predict", content=f'{{"inputs": {inputs}}}')
    assert_error(reply, 400, cause)
    assert ".cc" not in reply.text


def test_arrays_of_another_type_follow_the_json_rules(server):
    def send(model, array):
        return server.post(f"/models/{model}/predict", content=npy(array), headers=NPY)

    assert send("float32", np.asfortranarray([[0.1, 2], [3, 4]], ">f8")).json()["outputs"]["y"] == [[0.1, 2], [3, 4]]
    assert send("int8", np.float32([[2]])).json()["outputs"]["y"] == [[2]]
    assert_error(send("int8", np.float32([[1.5]])), 400, "got 1.5")
    assert_error(send("int64", np.float64([[2.0**63]])), 400, "out of range")
    assert_error(send("float32", np.bool_([[True]])), 400, "got bool")
    assert_error(send("float32", np.array([[1]], object)), 400, "pickled")
    assert_error(send("float32", np.zeros((10**9, 0))), 413, "empty tensor")


@given(data=st.data())
def test_a_damaged_binary_body_is_never_our_fault(server, data):
    body, headers = data.draw(st.sampled_from([(npy(np.ones((2, 2))), NPY), (npz(x=np.ones((2, 2))), NPZ)]))
    at = data.draw(st.integers(0, len(body) - 1))
    damaged = body[:at] + data.draw(st.binary(max_size=3)) + body[at + data.draw(st.sampled_from([1, 3, 999])) :]
    assert server.post("/models/float32/predict", content=damaged, headers=headers).status_code in (200, 400, 413)


def test_limits(server):
    assert_error(server.post("/predict", content=b" " * 2_000_001), 413, "--max-body")
    assert_error(server.post("/predict", content=iter([b" " * 1_500_000] * 2)), 413, "--max-body")
    assert_error(server.post("/models/int8/predict", content=npz(x=np.zeros((1, 10**6))), headers=NPZ), 413, "unpacks")
