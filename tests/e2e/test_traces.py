from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import models
from support.server import assert_error, eventually, npy, run_cli, serving


def traced(server, model, inputs):
    reply = server.predict(model, inputs, trace=True).raise_for_status().json()
    return reply["outputs"], server.get(f"/traces/{reply['trace_id']}").json()


def test_concurrent_requests_each_get_their_own_trace(server):
    def check(rows):
        inputs = np.random.default_rng(rows).random((rows, 64), np.float32)
        outputs, trace = traced(server, "dense", inputs.tolist())
        np.testing.assert_equal(np.float32(outputs["y"]), models.direct(models.dense(), {"x": inputs})["y"])
        assert trace["operators"][-1]["metadata"]["output_shapes"] == [[rows, 64]]
        assert [stage["name"] for stage in trace["stages"]] == ["decode", "queue", "run", "encode"]
        assert sum(operator["estimated_cost"] for operator in trace["operators"]) == pytest.approx(1)
        return trace["id"]

    with ThreadPoolExecutor(20) as threads:
        ids = set(threads.map(check, range(1, 21)))
    summaries = server.get("/models/dense/traces").json()["traces"]
    assert len(ids) == 20
    assert ids <= {summary["id"] for summary in summaries}


def test_a_binary_reply_names_its_trace_in_a_header(server):
    headers = {"content-type": "application/x-npy", "accept": "application/x-npz"}
    reply = server.post("/models/lookup/predict?trace=True", content=npy([1]), headers=headers)
    events = server.get(f"/traces/{reply.headers['x-trace-id']}?format=chrome").json()["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["decode", "queue", "run", "encode", "Gather"]


def test_the_plan(server):
    plan = server.get("/models/two_inputs/plan").json()["operators"]
    assert sorted(operator["output_names"] for operator in plan) == [["diff"], ["sum"]]
    assert sum(operator["estimated_cost"] for operator in plan) == pytest.approx(1)


def test_wrong_requests(server):
    assert_error(server.get("/traces/nope"), 404, "unknown trace")
    assert_error(server.predict("lookup", [1], trace="yes"), 400, "true or false")
    assert_error(server.predict("lookup", [99], trace=True), 400, "rejected the input")


def test_sampling_and_the_stores_bound(zoo):
    with serving(zoo / "lookup.onnx", "--trace-sample", 1, "--max-traces", 3) as server:
        for count in range(1, 6):
            assert set(server.predict("lookup", [0] * count).json()) == {"model", "version", "outputs"}
            listed = server.get("/models/lookup/traces").json()["traces"]  # which waits for this request's trace
        kept = [server.get(f"/traces/{row['id']}").json() for row in listed]
    assert [trace["operators"][0]["metadata"]["output_shapes"] for trace in kept] == [[[5, 4]], [[4, 4]], [[3, 4]]]


def test_the_commands_print_operators(server, zoo, tmp_path):
    np.save(tmp_path / "row.npy", [1])
    printed = run_cli("predict", "lookup", tmp_path / "row.npy", "--trace", "--url", server.url).stdout
    assert printed.count("Gather ") == 2
    assert "0 Gather y cpu cpu 100.0%" in " ".join(run_cli("inspect", zoo / "lookup.onnx").stdout.split())


def test_sampling_yields_to_traffic(zoo):
    with serving(zoo / "slow.onnx", "--trace-sample", 1, "--clones", 1) as server:
        with server.sending("/predict", b'{"inputs": [10000]}') as first, server.hanging("slow"):
            assert first.getresponse().status == 200
            assert server.get("/models/slow/traces").json()["traces"] == []
        eventually(lambda: server.get("/models/slow/traces").json()["traces"])
