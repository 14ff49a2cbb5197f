"""A handler that yields, as server-sent events and as one reply."""

import json
import signal
import time

import pytest

from modelpool.runtime import InvalidInputError
from modelpool.service import Client
from support import models, yielding
from support.server import assert_error, eventually, serving

EVENTS = {"accept": "text/event-stream"}
EACH_VALUE = """
def after(y, state: dict):
    for value in y.ravel():
        state["sum"] = state.get("sum", 0) + value
        yield {"sum": state["sum"]}
"""
BOTH_KINDS = pytest.mark.parametrize("name", ["plain", "waiting"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("streams")
    yielding.counting(home / "plain")
    yielding.counting(home / "waiting", is_async=True)
    for name in ("same", "each"):
        models.save(models.identity(), home / name / "model.onnx")
    (home / "each/handler.py").write_text(EACH_VALUE)
    with serving(home, "--trust-models", "--max-body", "1MB") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


@BOTH_KINDS
@pytest.mark.parametrize("padding", [0, 200_000], ids=["direct", "asgi"])
def test_each_result_is_an_event(server, name, padding):
    body = json.dumps({"inputs": {"count": 2}, "outputs": ["at"]}) + " " * padding
    reply = server.post(f"/models/{name}/predict", content=body, headers=EVENTS)
    events = [f'data: {{"model":"{name}","version":"1","outputs":{{"at":{at}}}}}' for at in range(2)]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.split("\n\n") == [*events, "event: done\ndata: {}", ""]


def test_without_events_the_results_come_as_one_reply(server, client):
    assert server.outputs("plain", {"count": 2}, outputs=["at"]) == [{"at": 0}, {"at": 1}]
    assert server.outputs("plain", {"count": 0}) == [*client.stream("plain", {"count": 0})] == []
    assert client.predict("plain", {"count": 3})["at"].tolist() == [0, 1, 2]
    assert_error(server.predict("plain", {"count": 10**9, "size": 10_000}), 413, "text/event-stream")
    assert [*client.stream("same", [[1, 2]])] == [{"y": [[1, 2]]}]


@BOTH_KINDS
def test_an_error_is_a_status_or_else_the_last_event(server, client, name):
    first = server.post(f"/models/{name}/predict", json={"inputs": {"count": 3, "fail_at": 0}}, headers=EVENTS)
    assert_error(first, 400, "it broke")
    results = client.stream(name, {"count": 3, "fail_at": 1})
    assert next(results)["at"] == 0
    with pytest.raises(InvalidInputError, match="it broke"):
        next(results)
    late = {"inputs": {"count": 10**6, "pause": 0.02}, "timeout": 0.5}
    assert "deadline_exceeded" in server.post(f"/models/{name}/predict", json=late, headers=EVENTS).text


@BOTH_KINDS
@pytest.mark.parametrize("padding", [0, 200_000], ids=["direct", "asgi"])
def test_a_slow_reader_holds_up_only_itself_and_stops_the_work_by_leaving(server, client, tmp_path, name, padding):
    mark = tmp_path / "mark"
    body = json.dumps({"inputs": {"count": 10**9, "size": 100_000, "mark": str(mark)}}) + " " * padding

    def has_paused():
        before = mark.exists() and mark.read_text()
        time.sleep(0.2)
        return before and before == mark.read_text() and before

    with server.stream("POST", f"/models/{name}/predict", content=body, headers=EVENTS) as reply:
        paused_at = int(eventually(has_paused))
        assert paused_at < 200
        assert len([*client.stream(name, {"count": 5})]) == 5
        lines = reply.iter_lines()
        assert any(f'"at":{paused_at + 2},' in line for line in lines)
        paused_at = int(eventually(has_paused))
    assert int(eventually(lambda: (ended := tmp_path / "mark.ended").exists() and ended.read_text())) <= paused_at + 1


def test_a_stream_keeps_its_state_only_if_it_ends_well(client):
    with client.session("each") as session:
        assert [*client.stream("each", [[1, 2]], session=session)] == [{"sum": 1}, {"sum": 3}]
        with pytest.raises(InvalidInputError, match="unknown output"):
            next(client.stream("each", [[100, 100]], session=session, outputs=["other"]))
        assert [*client.stream("each", [[4]], session=session)] == [{"sum": 7}]


def test_metrics_and_traces_time_the_results(server):
    names = "modelpool_first_result_seconds_count", "modelpool_result_gap_seconds_count"
    before = [server.metric(name, model="plain") for name in names]
    reply = server.post("/models/plain/predict?trace=true", json={"inputs": {"count": 4}}, headers=EVENTS)
    assert [server.metric(name, model="plain") for name in names] == [before[0] + 1, before[1] + 3]
    trace = server.get(f"/traces/{reply.headers['x-trace-id']}").json()
    assert {"predict: first result", "predict: later results"} <= {stage["name"] for stage in trace["stages"]}
    assert [operator["node_name"] for operator in trace["operators"]] == [f"result {at}" for at in range(1, 5)]


@pytest.mark.slow
def test_a_swap_and_a_shutdown_let_a_stream_finish(tmp_path):
    yielding.counting(tmp_path / "plain/1")
    with serving(tmp_path, "--trust-models", "--poll-interval", 0.05, "--shutdown-grace", 0) as server:
        results = Client(server.url).stream("plain", {"count": 10**3, "size": 100_000})
        assert next(results)["at"] == 0
        yielding.counting(tmp_path / "plain/2")
        eventually(lambda: server.states("plain") == {"2": "ready", "1": "unloading"})
        server.process.send_signal(signal.SIGTERM)
        assert [result["at"] for result in results] == [*range(1, 10**3)]
        assert server.process.wait(30) == 0
