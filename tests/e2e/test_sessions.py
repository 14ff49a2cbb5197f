"""Each caller's state is its own, lasts between requests, and is bounded."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from modelpool.service import Client
from support import models, recurrent
from support.server import assert_error, eventually, serving

SMOOTH = """
def after(y, state: dict) -> dict:
    state["seen"] = state.get("seen", 0) + 1
    return {"y": y, "seen": state["seen"]}
"""
SLOW = """
import time
def predict(word: str, seconds: float, state: dict) -> dict:
    time.sleep(seconds)
    state.setdefault("words", []).append(word)
    return {"words": state["words"]}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("sessions")
    for name in ("gru", "swapped", "wrapped"):
        models.save(recurrent.gru(), home / name / "1/model.onnx")
        write(home / name / "model.toml", recurrent.STATE)
    np.savez(home / "gru/example.npz", x=np.ones((2, 3), np.float32))
    write(home / "wrapped/handler.py", SMOOTH)
    for name in ("tally", "swapped_tally", "bounded", "brief"):
        write(home / name / "1/handler.py", recurrent.TALLY.format(decay=0.5))
    write(home / "bounded/model.toml", 'max_sessions = 2\nmax_session_bytes = "1kB"')
    write(home / "brief/model.toml", "session_idle = 0.2")
    write(home / "slow/handler.py", SLOW)
    write(home / "place/handler.py", "def predict(state: str): return {'state': state}")
    write(home / "chain/pipeline.toml", '[[step]]\nmodel = "gru"')
    write(home / "keys", "one\ntwo\n")
    return home


@pytest.fixture(scope="module")
def server(home):
    arguments = home, "--trust-models", "--poll-interval", 0.1, "--api-key-file", home / "keys", "--admin-key", "admin"
    with serving(*arguments, headers={"authorization": "Bearer one"}) as server:
        yield server


def begin(server, name):
    return server.post(f"/models/{name}/sessions").raise_for_status().json()["session"]


def release(server, home, name, file, content):
    (folder := home / name / ".new").mkdir()
    (folder / file).write_bytes(content)
    folder.rename(home / name / "2")
    assert server.post(f"/models/{name}/load", headers={"authorization": "Bearer admin"}).is_success
    assert server.states(name) == {"2": "ready", "1": "unloading"}


def test_interleaved_sessions_equal_their_lone_runs_through_a_swap_and_a_shrink(server, home):
    steps = np.random.default_rng(0).random((50, 6, 1, 3), np.float32)
    ids = [(begin(server, "swapped"), begin(server, "swapped_tally")) for _ in steps]

    def take_step(caller, at):
        x, (graph, handler) = steps[caller, at], ids[caller]
        total = server.outputs("swapped_tally", float(x[0, 0]), session=handler)["total"]
        return server.outputs("swapped", x.tolist(), session=graph), total

    answers = []
    with ThreadPoolExecutor(16) as threads:
        for at in range(6):
            answers.append([*threads.map(take_step, range(50), [at] * 50)])
            if at == 1:
                assert server.post("/shrink").is_success
            if at == 3:
                release(server, home, "swapped", "model.onnx", recurrent.gru(1).SerializeToString())
                release(server, home, "swapped_tally", "handler.py", recurrent.TALLY.format(decay=2).encode())
    for own, (*got,) in zip(steps, zip(*answers, strict=True), strict=True):
        assert all(outputs.keys() == {"y"} for outputs, _ in got)
        np.testing.assert_allclose([one["y"] for one, _ in got], recurrent.lone_run(recurrent.gru(), own), atol=1e-5)
        assert got[-1][1] == pytest.approx(sum(x * 0.5 ** (5 - at) for at, x in enumerate(own[:, 0, 0])))
    assert server.post("/models/swapped/sessions").json()["version"] == "2"
    for graph, _ in ids:
        assert server.delete(f"/models/swapped/sessions/{graph}").status_code == 204
    eventually(lambda: server.states("swapped") == {"2": "ready"})


def test_sessions_share_a_batch(server):
    ids, steps = [begin(server, "gru") for _ in range(8)], np.random.default_rng(1).random((2, 8, 1, 3), np.float32)
    for inputs in steps:
        answers = server.at_once("gru", [*inputs], [{"session": one} for one in ids])
    expected = [recurrent.lone_run(recurrent.gru(), steps[:, at])[1] for at in range(8)]
    np.testing.assert_allclose([one["y"] for one in answers], expected, atol=1e-5)
    assert server.meta("gru")["pool"]["largest_batch"] > 1


def test_no_request_gets_a_fresh_state_by_accident(server):
    session, x = begin(server, "gru"), [[1, 2, 3]]
    assert [spec["name"] for spec in server.meta("gru")["inputs"]] == ["x"]
    assert_error(server.predict("gru", x), 409, "session")
    assert_error(server.predict("gru", x, session="nothing"), 404, "unknown session")
    assert_error(server.predict("tally", 1, session=session), 404, "unknown session")
    assert_error(server.predict("gru", x, session=session, version=2), 409, "version 1")
    theirs = {"authorization": "Bearer two", "x-session": session}
    assert_error(server.post("/models/gru/predict", json={"inputs": x}, headers=theirs), 404, "another key")
    assert_error(server.delete(f"/models/gru/sessions/{session}", headers=theirs), 404)
    assert server.post("/models/gru/predict", json={"inputs": x}, headers={"x-session": session}).is_success
    assert_error(server.predict("gru", x * 2, session=session), 400, "the session's state has 1")
    assert_error(server.predict("chain", x), 503, "keeps state")
    assert server.outputs("place", "Ohio") == {"state": "Ohio"}


def test_a_request_that_fails_changes_nothing(server):
    session = begin(server, "tally")
    assert server.outputs("tally", 4, session=session) == {"total": 4}
    assert_error(server.predict("tally", -1, session=session), 400, "negative")
    assert_error(server.predict("tally", 9, session=session, outputs=["other"]), 400, "other")
    assert server.outputs("tally", 1, session=session, trace=True) == {"total": 3}


def test_a_handler_and_its_model_each_keep_state(server):
    steps = [[[1, 2, 3]], [[3, 2, 1]]]
    with Client(server.url, api_key="one") as client, client.session("wrapped") as session:
        last = [client.predict("wrapped", x, session=session) for x in steps][-1]
    np.testing.assert_allclose(last["y"], recurrent.lone_run(recurrent.gru(), steps)[-1], atol=1e-6)
    assert last["seen"] == 2
    assert server.metric("modelpool_sessions", model="wrapped") == 0


def test_requests_run_in_order_and_a_late_one_leaves_no_mark(server):
    session = begin(server, "slow")
    assert_error(server.predict("slow", {"word": "late", "seconds": 0.3}, session=session, timeout=0.05), 504)
    requests = [{"word": word, "seconds": 0.02} for word in "abcd"]
    answers = server.at_once("slow", requests, [{"session": session}] * 4)
    assert sorted(len(one["words"]) for one in answers) == [1, 2, 3, 4]
    assert sorted(max((one["words"] for one in answers), key=len)) == [*"abcd"]


def test_their_number_bytes_and_idle_time_are_bounded(server):
    first, second = begin(server, "bounded"), begin(server, "bounded")
    assert_error(server.post("/models/bounded/sessions"), 429, "max_sessions")
    assert_error(server.predict("bounded", 2000, session=first), 413, "max_session_bytes")
    assert server.outputs("bounded", 600, session=first) == {"total": 600}
    assert_error(server.predict("bounded", 600, session=second), 429, "max_session_bytes")
    server.delete(f"/models/bounded/sessions/{first}")
    assert server.outputs("bounded", 600, session=second) == {"total": 600}
    brief = begin(server, "brief")
    eventually(lambda: not server.metric("modelpool_sessions", model="brief"))
    assert_error(server.predict("brief", 1, session=brief), 404, "idle for over 0.2 seconds")


def test_a_sequence_is_a_session(server):
    def send(x, **parameters):
        tensor = {"name": "x", "datatype": "FP64", "shape": [], "data": [x]}
        return server.post("/v2/models/tally/infer", json={"inputs": [tensor], "parameters": parameters})

    totals = [
        send(8, sequence_id=7, sequence_start=True),
        send(2, sequence_id="other", sequence_start=True),
        send(1, sequence_id=7, sequence_end=True),
        send(3, sequence_id="other", sequence_start=True),
    ]
    assert [reply.json()["outputs"][0]["data"] for reply in totals] == [[8], [2], [5], [3]]
    assert_error(send(1, sequence_id=7), 404, "unknown session")
    assert_error(send(1, sequence_start=True), 400, "sequence_id")
    assert_error(send(-1, sequence_id="other", sequence_end=True), 400, "the session has ended")


def test_an_unload_ends_its_sessions(server):
    session, admin = begin(server, "place"), {"authorization": "Bearer admin"}
    assert server.post("/models/place/unload", headers=admin).json()["models"][0]["state"] == "unloaded"
    assert server.post("/models/place/load", headers=admin).is_success
    assert_error(server.predict("place", "Ohio", session=session), 404, "unknown session")
