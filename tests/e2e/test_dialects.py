"""The Open Inference Protocol, v1 and SageMaker, by hand. Real clients are in tests/service/dialects."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelpool.runtime import InvalidInputError, MethodSpec, TensorSpec, TooLargeError
from modelpool.runtime.core.specs import DTYPES
from modelpool.service import Client
from modelpool.service.dialects.call import Target
from modelpool.service.dialects.v2 import V2Call
from modelpool.service.formats.raw_tensors import DATATYPES, write_raw
from support import models
from support.arrays import assert_same_bits, matrices
from support.server import assert_error, npy, serving

LENGTH = "inference-header-content-length"
FLOWERS = np.float32([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])


def tensor(name="x", shape=(1, 2), datatype="FP32", size=None, **more):
    sized = {} if size is None else {"parameters": {"binary_data_size": size}}
    return {"name": name, "shape": shape, "datatype": datatype, **sized, **more}


def infer(server, model, inputs, raw=b"", length=None, **fields):
    head = json.dumps({"inputs": inputs, **fields}).encode()
    headers = {LENGTH: str(len(head) if length is None else length)}
    return server.post(f"/v2/models/{model}/infer", content=head + raw, headers=headers)


def decode(head, raw, method):
    call = V2Call(Target("m"), b"", {LENGTH.encode(): b"%d" % len(head)}, body := head + raw)
    call.read_options()
    return call.read_inputs(method), body


def test_every_dialect_gives_a_zipmap_model_the_same_answer(server):
    direct = models.direct(models.iris(), {"X": FLOWERS})
    labels, records = direct["output_label"].tolist(), direct["output_probability"]
    table, rows = np.float32([[*record.values()] for record in records]), FLOWERS.tolist()
    by_column = {"output_label": labels, "output_probability": records}
    by_row = [dict(zip(by_column, row, strict=True)) for row in zip(labels, records, strict=True)]
    assert server.outputs("iris", rows) == by_column
    for path in ("/v1/models/iris:predict", "/v1/models/iris/versions/1:predict", "/invocations?model=iris"):
        assert server.post(path, json={"instances": rows}).json() == {"predictions": by_row}
        assert server.post(path, json={"inputs": rows, "signature_name": "serving_default"}).json() == {
            "outputs": by_column
        }
    headers = {"content-type": "application/x-npy", "accept": "application/x-npz"}
    packed = server.post("/invocations?model=iris", content=npy(FLOWERS), headers=headers)
    np.testing.assert_equal(np.load(io.BytesIO(packed.content))["output_probability"], table)
    for data in (rows, FLOWERS.ravel().tolist()):
        label, scores = infer(server, "iris", [tensor("X", [2, 4], data=data)]).json()["outputs"]
        assert label == {"name": "output_label", "datatype": "BYTES", "shape": [2], "data": labels}
        np.testing.assert_equal(np.float32(scores["data"]).reshape(scores["shape"]), table)
    binary = {"parameters": {"binary_data_output": True}}
    reply = infer(server, "iris", [tensor("X", [2, 4], size=32)], FLOWERS.tobytes(), **binary)
    assert reply.content.endswith(table.tobytes())
    with Client(server.url) as client:
        np.testing.assert_equal(client.predict("iris", FLOWERS)["output_probability"], table)


def test_a_body_with_no_header_is_one_row(server):
    row = np.float32([[1, 2]])
    reply = server.post("/v2/models/café au lait/infer", content=row.tobytes(), headers={LENGTH: "0"})
    assert reply.content[int(reply.headers[LENGTH]) :] == (row * 2).tobytes()
    assert_error(server.post("/v2/models/café au lait/infer", content=b"123", headers={LENGTH: "0"}), 400, "8 bytes")
    reply = server.post("/v2/models/string/infer", content="é".encode(), headers={LENGTH: "0"})
    assert reply.content.endswith(b"\2\0\0\0" + "é".encode())


def test_options_and_other_types(server):
    reply = infer(server, "float32", [tensor(datatype="FP64", data=[0.5, "NaN"])], id="a", parameters={"trace": True})
    assert (reply.json()["id"], reply.json()["outputs"][0]["data"]) == ("a", [0.5, "NaN"])
    assert server.get(f"/traces/{reply.json()['parameters']['trace_id']}").is_success
    assert_error(infer(server, "int32", [tensor(data=[1, 1.5])]), 400, "1.5")
    slow = [tensor("steps", [1], "INT64", data=[10**12])]
    assert_error(infer(server, "slow", slow, parameters={"timeout": 50_000}), 504, "0.05 seconds")


@pytest.mark.parametrize(
    ("inputs", "more", "status", "fragment"),
    [
        ([tensor(size=8)], {"raw": bytes(7)}, 400, "7 bytes left"),
        ([tensor(size=8)], {"raw": bytes(9)}, 400, "1 bytes are left"),
        ([tensor(size=4)], {"raw": bytes(4)}, 400, "is 8 bytes, got 4"),
        ([tensor(size=-8)], {"raw": bytes(8)}, 400, "-8"),
        ([tensor(size=8)], {"raw": bytes(8), "length": 9999}, 400, "9999"),
        ([tensor(size=8)], {"raw": bytes(8), "length": "-1"}, 400, "Inference-Header-Content-Length"),
        ([tensor(size=8, data=[1, 2])], {"raw": bytes(8)}, 400, "either"),
        ([tensor(shape=[2**40, 2**40], size=8)], {"raw": bytes(8)}, 400, "got 8"),
        ([tensor(shape=[2**40, 2**40], data=[1])], {}, 400, "its data has the shape [1]"),
        ([tensor(shape=[0, 2**40], data=[])], {}, 413, "empty"),
        ([tensor(shape=[2**40, 1], datatype="BYTES", size=4)], {"raw": bytes(4)}, 400, "inside string 1"),
        ([tensor(shape=[1, 1], datatype="BYTES", size=5)], {"raw": b"\1\0\0\0\xff"}, 400, "UTF-8"),
        ([tensor(shape=[-1, 2], data=[1, 2])], {}, 400, "0 or more"),
        ([tensor(shape=[2, 1], data=[[1, 2]])], {}, 400, "[1, 2]"),
        ([tensor(data=[1, [2]])], {}, 400, "ragged"),
        ([tensor(datatype="FP33", data=[1, 2])], {}, 400, "did you mean"),
        ([tensor(data=[1, 2])] * 2, {}, 400, "twice"),
        ([], {}, 400, "missing"),
        ([tensor(data=[1, 2])], {"output": []}, 400, '"outputs"?'),
        ([tensor(data=[1, 2])], {"parameters": {"priority": 4}}, 400, "priority"),
        ([tensor(parameters={"shared_memory_region": "r"})], {}, 400, "shared_memory_region"),
    ],
)
def test_bad_v2_requests(server, inputs, more, status, fragment):
    assert_error(infer(server, "float32", inputs, **more), status, fragment)


@pytest.mark.parametrize("dtype", DTYPES)
@given(st.data())
def test_binary_tensors_are_read_exactly_and_in_place(dtype, data):
    array, method = data.draw(matrices(dtype)), MethodSpec("m", (TensorSpec("x", dtype, (-1, -1)),), ())
    raw = write_raw(array)
    head = json.dumps({"inputs": [tensor("x", array.shape, DATATYPES[dtype], len(raw))]}).encode()
    head += b" " * data.draw(st.integers(0, 7))
    inputs, body = decode(head, raw, method)
    assert_same_bits(inputs["x"], array)
    assert inputs["x"].flags.aligned
    if dtype != "string":
        assert np.shares_memory(inputs["x"], np.frombuffer(body, np.uint8)) == (len(head) % array.itemsize == 0)


SIZES = st.integers(-1, 4) | st.sampled_from([2**31, 2**63, 2**70, 1.5, None, "2", True])


@settings(max_examples=500)
@given(st.lists(SIZES, max_size=3), st.sampled_from(DTYPES), st.binary(max_size=16), st.none() | SIZES)
def test_any_binary_body_is_read_whole_or_refused(shape, dtype, raw, size):
    head = json.dumps({"inputs": [tensor("x", shape, DATATYPES[dtype], len(raw) if size is None else size)]}).encode()
    try:
        inputs, _ = decode(head, raw, MethodSpec("m", (TensorSpec("x", dtype, None),), ()))
    except (InvalidInputError, TooLargeError):
        return
    assert (list(inputs["x"].shape), write_raw(inputs["x"])) == (shape, raw)


def test_v1_forms_status_and_metadata(server):
    def predict(model, **body):
        return server.post(f"/v1/models/{model}:predict", json=body)

    assert predict("float32", instances=[[1, 2]]).json() == {"predictions": [[1, 2]]}
    assert predict("float32", inputs={"x": [[1, 2]]}).json() == {"outputs": [[1, 2]]}
    reply = predict("two_inputs", instances=[{"a": [3, 4], "b": [1, 1]}])
    assert reply.json() == {"predictions": [{"sum": [4, 5], "diff": [2, 3]}]}
    assert predict("string", instances=[[{"b64": "w6k="}, "a"]]).json() == {"predictions": [["é", "a"]]}
    assert_error(predict("string", instances=[[{"b64": "/w=="}]]), 400, "UTF-8")
    assert_error(predict("float32", inputs=[[1]], signature_name="other"), 404, "other")
    status = server.get("/v1/models/iris").json()
    assert (status["ready"], status["model_version_status"][0]["state"]) == (True, "AVAILABLE")
    assert_error(server.get("/v1/models/iris/versions/9"), 404, "9")
    signatures = server.get("/v1/models/iris/versions/1/metadata").json()["metadata"]["signature_def"]["signature_def"]
    described = signatures["serving_default"]["inputs"]["X"]
    assert (described["dtype"], [axis["size"] for axis in described["tensor_shape"]["dim"]]) == (
        "DT_FLOAT",
        ["-1", "4"],
    )


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/models/iris:explain", "explain"),
        ("/v1/models/iris/labels/stable:predict", "labels"),
        ("/v2/systemsharedmemory/region/r/register", "systemsharedmemory"),
        ("/v2/models/iris/trace/setting", "trace"),
        ("/v2/logging", "logging"),
    ],
)
def test_what_is_missing_is_refused_by_name(server, path, name):
    assert_error(server.post(path), 404, f'"{name}"', "not supported")


def test_a_triton_repository_serves_as_it_is(tmp_path):
    echo = models.build("(string[N] x) => (string[N] y_bytes) { y_bytes = Identity(x) }")
    models.save(echo, tmp_path / "echo/3/model.onnx")
    (tmp_path / "echo/config.pbtxt").write_text("max_batch_size: 8")
    (tmp_path / "broken.onnx").touch()
    with serving(tmp_path, "--default-model", "echo") as server:
        assert 'config.pbtxt is not read, for ["echo"]' in server.log
        assert server.get("/ping").is_success
        assert server.post("/invocations", json={"instances": ["é"]}).json() == {"predictions": [{"b64": "w6k="}]}
        unready = server.get("/v2/models/broken/ready")
        assert (unready.status_code, unready.json()["ready"]) == (503, False)
        assert [row["name"] for row in server.post("/v2/repository/index", json={"ready": True}).json()] == ["echo"]


def test_rows_of_integers(server):
    pixels = np.zeros((1, 64), np.float32)
    (row,) = server.post("/v1/models/forest:predict", json={"instances": pixels.tolist()}).json()["predictions"]
    assert [row["label"]] == models.direct(models.forest(), {"X": pixels})["label"].tolist()


def test_each_row_gets_its_own_values_or_an_error(tmp_path):
    for name, model in {
        "declared": models.by_target(),
        "unnamed": models.by_target("[?, ?, ?]"),
        "fixed": models.by_target("[3, 3, 2]", rows=3),
        "totals": models.build(
            "(float[N, 3] x) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, a) }", a=np.int64([0])
        ),
    }.items():
        models.save(model, tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "fixed.example.npz", x=np.zeros((3, 2), np.float32))
    rows = [[1, 2], [3, 4], [5, 6]]
    own = [[[k * value for value in row] for k in (1, 10, 100)] for row in rows]
    with serving(tmp_path) as server:
        for name in ("declared", "unnamed", "fixed"):
            both = server.post(f"/v1/models/{name}:predict", json={"instances": rows}).json()["predictions"]
            one = server.post("/invocations", json={"model": name, "instances": rows, "outputs": ["y"]}).json()
            assert [row["y"] for row in both] == one["predictions"] == own
        assert_error(server.post("/v1/models/totals:predict", json={"instances": [[1, 2, 3]] * 3}), 400, '"inputs"')


def test_null_is_nan_in_other_servers_dialects(server):
    assert infer(server, "float32", [tensor(data=[1.0, None])]).json()["outputs"][0]["data"] == [1, "NaN"]
    body = {"instances": [[1.0, None]], "parameters": {"own": 1}}
    assert server.post("/v1/models/float32:predict", json=body).json() == {"predictions": [[1, "NaN"]]}
    assert_error(server.post("/v1/models/int64:predict", json=body), 400, "null")
    assert_error(server.predict("float32", [[1.0, None]]), 400, '"NaN"')


def test_a_model_named_stats_and_one_that_failed(tmp_path):
    models.save(models.scale(2), tmp_path / "stats.onnx")
    (tmp_path / "broken.onnx").touch()
    with serving(tmp_path) as server:
        both = server.get("/v2/models/stats").json()
        assert (both["inputs"][0]["name"], both["model_stats"][0]["name"]) == ("x", "stats")
        status = server.get("/v1/models/broken")
        assert (status.status_code, status.json()["ready"]) == (503, False)
