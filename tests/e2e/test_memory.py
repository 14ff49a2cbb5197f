import numpy as np
import pytest

from support import models
from support.server import assert_error, eventually, serving
from support.traffic import traffic


@pytest.fixture
def hungry(tmp_path):
    return models.save(models.hungry(), tmp_path / "hungry.onnx")


def scratch_mb(server):
    return server.meta("hungry")["memory"]["scratch_bytes"] / 1e6


@pytest.mark.parametrize("route", ["/shrink", "/models/hungry/shrink"])
def test_shrink_frees_scratch_memory(hungry, route):
    with serving(hungry, "--idle-shrink", 0) as server:
        assert server.outputs("hungry", [200]) == {"y": 1}
        assert scratch_mb(server) >= 200
        reply = server.post(route).json()
        assert reply["released_bytes"] == reply["resident_bytes_before"] - reply["resident_bytes_after"] > 0
        assert scratch_mb(server) < 200
        assert server.outputs("hungry", [1]) == {"y": 1}


def test_an_idle_model_shrinks_by_itself(hungry):
    with serving(hungry, "--idle-shrink", 0.1) as server:
        server.outputs("hungry", [200])
        eventually(lambda: scratch_mb(server) < 200)


def test_shrinking_under_load_changes_no_answer(server):
    inputs = np.random.default_rng(0).random((300, 64), np.float32)
    with traffic(lambda: server.outputs("dense", inputs.tolist())["y"]) as answers:
        for _ in range(10):
            server.post("/shrink").raise_for_status()
    for answer in answers:
        np.testing.assert_equal(np.float32(answer), models.direct(models.dense(), {"x": inputs})["y"])


@pytest.mark.parametrize("cache_size", ["1GB", "0"])
@pytest.mark.slow
def test_only_a_run_that_can_never_fit_the_cap_is_refused(hungry, cache_size):
    models.save(models.dense(4096), hungry.with_name("larger than the cap.onnx"))
    with serving(hungry.parent, "--max-scratch", "60MB", "--cache-size", cache_size) as server:
        assert server.states("larger than the cap") == {"1": "ready"}
        with traffic(lambda: server.outputs("hungry", [40])), traffic(lambda: server.outputs("hungry", [1])):
            for trace in (False, True) * 3:
                assert_error(server.predict("hungry", [100], trace=trace), 413, "--max-scratch")
            assert server.predict("hungry", [40], trace=True).is_success
