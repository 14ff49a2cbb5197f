"""Triton's own Python client, with its defaults, and its perf_analyzer."""

import csv

import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support import models
from support.arrays import assert_same_bits, matrices
from support.programs import ROOT, call


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(name, array, binary=True):
    datatype = "BF16" if array.dtype.name == "bfloat16" else np_to_triton_dtype(array.dtype)
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def test_health_metadata_and_config(client):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("iris", "1")) == (True,) * 3
    assert not client.is_model_ready("iris", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("iris", "1")["outputs"] == [
        {"name": "output_label", "datatype": "BYTES", "shape": [-1]},
        {"name": "output_probability", "datatype": "FP32", "shape": [-1, 3]},
    ]
    config = client.get_model_config("café au lait")
    assert (config["max_batch_size"], config["output"]) == (64, [{"name": "y", "data_type": "TYPE_FP32", "dims": [2]}])
    assert client.get_model_config("scalar")["max_batch_size"] == 0


@pytest.mark.parametrize("form", ["binary", "json", "gzip", "deflate"])
@pytest.mark.parametrize("dtype", models.ELEMENT_TYPES)
@settings(max_examples=5)
@given(data=st.data())
def test_every_type_comes_back_whole(client, dtype, form, data):
    array = data.draw(matrices(dtype))
    binary = form != "json" or dtype == "bfloat16"  # which the client has no JSON for
    coding = form if form in ("gzip", "deflate") else None
    got = client.infer(
        dtype,
        [tensor("x", array, binary)],
        outputs=None if binary else [triton.InferRequestedOutput("y", binary_data=False)],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    ).as_numpy("y")
    if dtype == "string" and binary:
        got = np.frompyfunc(bytes.decode, 1, 1)(got)
    assert_same_bits(got, array)


@pytest.mark.parametrize("dtype", models.ELEMENT_TYPES)
@settings(max_examples=5)
@given(data=st.data())
def test_every_type_comes_back_whole_over_grpc(server, dtype, data):
    array = data.draw(matrices(dtype))
    sent = triton_grpc.InferInput("x", list(array.shape), tensor("x", array).datatype()).set_data_from_numpy(array)
    with triton_grpc.InferenceServerClient(server.grpc) as client:
        got = client.infer(dtype, [sent]).as_numpy("y")
    assert_same_bits(np.frompyfunc(bytes.decode, 1, 1)(got) if dtype == "string" else got, array)


def test_grpc_describes_what_http_does(server, client):
    with triton_grpc.InferenceServerClient(server.grpc) as over_grpc:
        assert (over_grpc.is_server_live(), over_grpc.is_server_ready(), over_grpc.is_model_ready("iris", "1")) == (
            True,
        ) * 3
        assert list(over_grpc.get_server_metadata().extensions) == client.get_server_metadata()["extensions"]
        assert list(over_grpc.get_model_metadata("iris").outputs[1].shape) == [-1, 3]
        config = over_grpc.get_model_config("café au lait", as_json=True)["config"]
        assert (config["max_batch_size"], config["output"]) == (
            64,
            [{"name": "y", "data_type": "TYPE_FP32", "dims": ["2"]}],
        )
        over_grpc.unload_model("iris", headers=server.admin)
        assert {row.name: row.state for row in over_grpc.get_model_repository_index().models}["iris"] == "UNAVAILABLE"
        over_grpc.load_model("iris", headers=server.admin)
        assert over_grpc.get_inference_statistics("iris").model_stats[0].version == "1"


def test_binary_and_json_tensors_mix(client):
    a, b = np.float32([[3, 4]]), np.float32([[1, 2]])
    outputs = [triton.InferRequestedOutput("diff", binary_data=False), triton.InferRequestedOutput("sum")]
    result = client.infer("two_inputs", [tensor("b", b, False), tensor("a", a)], outputs=outputs, request_id="7")
    assert (result.as_numpy("sum").tolist(), result.get_output("diff")["data"]) == ([[4, 6]], [2, 2])
    assert result.get_response()["id"] == "7"


def test_classification(client):
    top = [triton.InferRequestedOutput("y", class_count=2)]
    result = client.infer("uint8", [tensor("x", np.uint8([[1, 9, 9], [5, 0, 7]]))], outputs=top)
    assert result.as_numpy("y").tolist() == [[b"9:1", b"9:2"], [b"7:2", b"5:0"]]
    top = [triton.InferRequestedOutput("output_probability", class_count=1)]
    result = client.infer("iris", [tensor("X", np.float32([[5.1, 3.5, 1.4, 0.2]]))], outputs=top)
    assert result.as_numpy("output_probability").item().endswith(b":0:setosa")


def test_the_repository_and_statistics(server, client):
    def state():
        return next(row["state"] for row in client.get_model_repository_index() if row["name"] == "lookup")

    client.unload_model("lookup", headers=server.admin)
    assert (state(), client.is_model_ready("lookup")) == ("UNAVAILABLE", False)
    client.load_model("lookup", headers=server.admin)
    assert state() == "READY"
    client.infer("lookup", [tensor("index", np.int64([1, 2, 3]))])
    with pytest.raises(InferenceServerException, match="rejected"):
        client.infer("lookup", [tensor("index", np.int64([99]))])
    (stats,) = client.get_inference_statistics("lookup")["model_stats"]
    counts = [stats["inference_stats"][key]["count"] for key in ("success", "fail", "queue")]
    assert (stats["inference_count"], stats["execution_count"], counts) == (3, 2, [1, 1, 2])
    assert stats in client.get_inference_statistics()["model_stats"]
    with pytest.raises(InferenceServerException, match="config"):
        client.load_model("lookup", headers=server.admin, config="{}")


@pytest.mark.parametrize(
    "flags", [(), ("-b", 4), ("--async", "--input-tensor-format", "json"), ("-i", "grpc")], ids=str
)
def test_perf_analyzer_completes(server, tmp_path, flags):
    home = ROOT / "build/perf-analyzer"
    # It is built for a newer C library than Debian's.
    libc = home / "libraries/x86_64-conda-linux-gnu/sysroot/lib64"
    loader = libc / "ld-linux-x86-64.so.2", "--library-path", f"{libc}:{home}/libraries/lib:/usr/lib/x86_64-linux-gnu"
    target = "-u", server.grpc if "grpc" in flags else f"127.0.0.1:{server.port}", "-m", "forest"
    brief = "--measurement-interval", 300, "--stability-percentage", 999, "-f", tmp_path / "report.csv"
    output = call(*loader, home / "perf_analyzer/bin/perf_analyzer", *target, *brief, *flags, timeout=120)
    assert "Execution count" in output
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert float(report["Server Compute Infer"]) > 0
