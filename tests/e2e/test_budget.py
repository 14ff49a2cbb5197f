import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from support import models
from support.server import assert_error, eventually, serving
from support.traffic import traffic

ROW = np.ones((1, 64), np.float32)


def test_more_models_than_fit(tmp_path):
    paths = [models.save(models.dense(seed=seed), tmp_path / f"m{seed}.onnx") for seed in range(5)]
    expected = [models.direct(path, {"x": ROW})["y"] for path in paths]
    models.save(models.dense(256), tmp_path / "huge.onnx")
    size, choices = paths[0].stat().st_size, random.Random(0)

    def ask(index):
        np.testing.assert_allclose(
            server.outputs(f"m{index}", ROW.tolist())["y"], expected[index], rtol=1e-4, atol=1e-5
        )

    def loaded():
        return [row["name"] for row in server.get("/models").json()["models"] if row["state"] == "ready"]

    with serving(tmp_path, "--memory-budget", 2 * size) as server:
        assert_error(server.predict("huge", [1]), 503, "can never fit", "--memory-budget")
        ask(0)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(ask, [4] * 8))
        assert loaded() == ["m0", "m4"]
        assert server.metric("modelpool_loads_total", model="m4", outcome="loaded") == 1
        with traffic(lambda: ask(choices.randrange(5)), clients=6):
            eventually(lambda: server.metric("modelpool_evictions_total") > 30)
            assert server.metric("modelpool_weights_bytes") <= 2 * size
        assert server.get("/readyz").status_code == 200


def test_a_model_in_use_is_never_evicted(tmp_path):
    size = models.save(models.slow(), tmp_path / "a.onnx").stat().st_size
    models.save(models.slow(), tmp_path / "b.onnx")
    (tmp_path / "b.toml").write_text("timeout = 0.3")
    with serving(tmp_path, "--memory-budget", size, "--clones", 1) as server:
        with server.hanging("a"), server.hanging("a"):
            eventually(lambda: server.meta("a")["pool"]["queued"])
            assert_error(server.predict("b", [1]), 429, "--memory-budget")
            assert (server.states("a"), server.states("b")) == ({"1": "ready"}, {"1": "unloaded"})
        assert eventually(lambda: server.predict("b", [1]).is_success)


def test_a_slow_load_is_bounded_by_the_timeout_and_is_a_stage_of_its_own(tmp_path):
    size = models.save(models.slow(), tmp_path / "a.onnx").stat().st_size
    for name, timeout in (("b", 0.01), ("c", 60)):
        models.save(models.slow(), tmp_path / f"{name}.onnx")
        (tmp_path / f"{name}.toml").write_text(f"timeout = {timeout}\nisolate = true")
    with serving(tmp_path, "--memory-budget", size, "--clones", 1) as server:
        eventually(lambda: server.predict("b", [1]).json().get("error", "").startswith("the model is still loading"))
        trace = server.get(f"/traces/{server.predict('c', [1], trace=True).json()['trace_id']}").json()
        assert [stage["name"] for stage in trace["stages"]] == ["load", "decode", "queue", "run", "encode"]


def test_a_model_whose_requests_are_all_alike_counts_as_used(tmp_path):
    size = max(models.save(models.scale(2), tmp_path / f"{name}.onnx").stat().st_size for name in "abc")
    with serving(tmp_path, "--memory-budget", 2 * size, "--batching", "on") as server:
        for name in "aabaac":
            server.outputs(name, [[1, 2]])
        assert [server.states(name)["1"] for name in "abc"] == ["ready", "unloaded", "ready"]


def test_a_pushs_trial_run_needs_room_in_the_budget(tmp_path):
    path = models.save(models.slow(), tmp_path / "models/a/1/model.onnx")
    models.save(models.slow(), tmp_path / "b/model.onnx").with_suffix(".toml").write_text("timeout = 0.3")
    archive = Path(shutil.make_archive(tmp_path / "b", "tar", tmp_path / "b")).read_bytes()
    with serving(tmp_path / "models", "--memory-budget", path.stat().st_size, "--clones", 1) as server:
        with server.hanging("a"), server.hanging("a"):
            eventually(lambda: server.meta("a")["pool"]["queued"])
            assert_error(server.post("/models/b/versions", content=archive), 429, "--memory-budget")
        assert eventually(lambda: server.post("/models/b/versions", content=archive).status_code == 201)
        assert (server.metric("modelpool_evictions_total", model="a"), server.predict("a", [1]).status_code) == (1, 200)
