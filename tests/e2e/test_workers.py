"""Worker processes, on ONNX Runtime with `isolate`, so that the base install covers them."""

import signal

import numpy as np
import psutil
import pytest

from modelpool.runtime import LoadError, Tracer, load
from modelpool.runtime.engines import Engine
from support import models
from support.server import assert_error, eventually, serving
from support.traffic import traffic


def workers(server, count):
    return eventually(lambda: len(found := server.workers()) == count and found)


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def isolated(tmp_path):
    (tmp_path / "slow.toml").write_text("isolate = true\nclones = 2\nbatching = 'off'")
    with serving(models.save(models.slow(), tmp_path / "slow.onnx"), "--cpus", 2) as server:
        yield server


def test_a_killed_worker_fails_only_its_own_request(isolated, tmp_path):
    (tmp_path / "slow.onnx").unlink()  # its replacement doesn't need the file
    with traffic(lambda: isolated.predict("slow", [2000])) as replies:
        for _ in range(2):
            eventually(lambda: len(replies) > 20)
            victim = min(workers(isolated, 2), key=psutil.Process.create_time)
            victim.kill()
            eventually(lambda: victim not in workers(isolated, 2))  # noqa: B023 - called at once
        answered = len(replies)
        eventually(lambda: len(replies) > answered + 20)
    failed = [reply for reply in replies if reply.is_error]
    for reply in failed:
        assert_error(reply, 500, "worker process died (Killed)")
    assert len(failed) <= 2
    assert all(reply.json()["outputs"] == {"y": [2000]} for reply in replies if reply.is_success)


def test_a_hung_worker_is_replaced_while_probes_answer(isolated):
    isolated.post("/shrink")
    (hung,) = workers(isolated, 1)
    hung.suspend()
    assert_error(isolated.predict("slow", [1], timeout=0.2), 504)
    assert isolated.get("/healthz").is_success
    assert isolated.outputs("slow", [3]) == {"y": [3]}
    eventually(lambda: has_ended(hung))


def test_no_worker_outlives_a_killed_server(isolated):
    with isolated.hanging("slow"):
        crew = workers(isolated, 2)
        eventually(lambda: max(worker.cpu_times().user for worker in crew) > 1.5)
        isolated.process.send_signal(signal.SIGKILL)
        eventually(lambda: all(map(has_ended, crew)))


def test_workers_come_back_after_their_fork_server_is_killed(isolated):
    (parent,), before = psutil.Process(isolated.process.pid).children(), workers(isolated, 2)
    parent.kill()
    eventually(lambda: all(map(has_ended, before)) and isolated.predict("slow", [3]).is_success)
    isolated.post("/models/slow/unload")
    eventually(lambda: not psutil.Process(isolated.process.pid).children())


def test_large_and_odd_values_cross_unchanged():
    x = np.random.default_rng(0).random((3000, 2), np.float32).repeat(10, 0)
    with load(models.two_inputs().SerializeToString(), isolate=True) as program:
        first = program.predictor().run([x, x[::-1]])
        program.predictor().run([x, x])
    np.testing.assert_equal(first, models.direct(models.two_inputs(), {"a": x, "b": x[::-1].copy()}))
    with load(models.iris().SerializeToString(), isolate=True) as program:
        assert program.predictor()(np.ones((1, 4))).tolist() == ["setosa"]


def test_what_an_engine_lacks_is_an_error(tmp_path, monkeypatch):
    model = models.scale(2).SerializeToString()
    for options, message in [
        ({"providers": ["acl"]}, 'no provider "acl"'),
        ({"device": "cuda"}, 'no device "cuda"'),
        ({"precision": "bfloat16"}, 'no precision "bfloat16"'),
        ({"engine": "torch"}, "trust=True"),
    ]:
        with pytest.raises(LoadError, match=message):
            load(model, **options)
    monkeypatch.setattr(Engine, "is_installed", lambda _: False)
    with pytest.raises(LoadError, match=r"pip install '.\[openvino\]'"):
        load(model, engine="openvino")


def test_a_trace_names_the_provider_that_ran_each_operator(tmp_path):
    """Azure is the only other provider in the CPU build. It takes no standard operator, and so calls nothing."""
    tracer = Tracer()
    with load(models.scale(2).SerializeToString(), providers=["Azure"], cache_dir=tmp_path) as program:
        assert program.predictor().run([[[1, 2]]], tracer=tracer)["y"].tolist() == [[2, 4]]
        assert program.uncosted_plan()[0].preferred_compute_unit is None
    assert tracer.traces[0].operators[0].metadata["provider"] == "CPUExecutionProvider"
