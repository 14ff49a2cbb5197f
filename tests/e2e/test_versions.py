import shutil
import time

import numpy as np
import psutil
import pytest

from support import models
from support.server import assert_error, eventually, serving
from support.traffic import traffic

FAST = ("--poll-interval", 0.03)


def publish(folder, version):
    """Version N multiplies by N."""
    return models.save(models.scale(version), folder / f"m/{version}/model.onnx")


def served_version(server, **options):
    reply = server.predict("m", [[1, 1]], **options).raise_for_status().json()
    assert reply["outputs"]["y"] == [[int(reply["version"])] * 2]
    return int(reply["version"])


def errors(server):
    return " ".join(row["error"] or "" for row in server.get("/models").json()["models"])


@pytest.fixture
def folder(tmp_path):
    publish(tmp_path / "models", 1)
    return tmp_path / "models"


@pytest.mark.slow
def test_fifty_swaps_under_traffic_fail_no_request(folder):
    with serving(folder, *FAST) as server, traffic(lambda: served_version(server), clients=2) as seen:
        for version in range(2, 52):
            path = publish(folder.with_name("staging"), version)
            target, content = folder / f"m/{version}/model.onnx", path.read_bytes()
            target.parent.mkdir()
            if version % 5 == 0:  # corrupt or half-copied, and then mended
                target.write_bytes(content[: len(content) // 2] if version % 2 else content[::-1])
                eventually(lambda version=version: server.states("m").get(str(version)) == "failed")
                assert served_version(server) == version - 1
            if version % 17 == 0:
                hidden = folder.rename(folder.with_name("hidden"))
                eventually(lambda: "files are gone" in errors(server))
                hidden.rename(folder)
            target.write_bytes(content)
            eventually(lambda version=version: served_version(server) == version)
            if version > 3:  # polls grow rarer as the folder grows
                shutil.rmtree(folder / f"m/{version - 3}")
        eventually(lambda: server.states("m") == {"51": "ready"})
    assert len(set(seen)) > 25


def test_a_version_is_left_alone_while_its_weights_are_written(folder):
    """The file has its full size from the start, so each half-written state would load, and answer wrongly."""
    staged = folder.with_name("staging") / "model.onnx"
    summed = models.build(
        "(float[N, 2] x) => (float[N, 2] y) { k = ReduceSum(w) y = Mul(x, k) }",
        w=np.full((2, 512), 2 / 1024, np.float32),
    )
    weights = models.save(summed, staged, save_as_external_data=True, location="weights").with_name("weights")
    content = weights.read_bytes()
    weights.write_bytes(bytes(len(content)))
    with serving(folder, "--poll-interval", 0.5) as server, weights.open("r+b", buffering=0) as file:
        staged.parent.rename(folder / "m/2")
        for start in range(0, len(content), 64):
            assert served_version(server) == 1
            time.sleep(0.025)
            file.write(content[start : start + 64])
        eventually(lambda: served_version(server) == 2)


def test_a_version_that_gives_only_nan_is_not_switched_in(folder):
    with serving(folder, *FAST) as server:
        models.save(models.scale(np.nan), folder / "m/2/model.onnx")
        eventually(lambda: 'output "y" is only NaN' in errors(server))
        assert served_version(server) == 1
        assert_error(server.post("/models/m/load"), 409, "version 2", "only NaN")
    models.save(models.scale(np.nan), folder / "m/3/model.onnx")
    with serving(folder) as server:
        assert served_version(server) == 1


def test_a_version_whose_inputs_differ_takes_over_with_a_warning(folder):
    with serving(folder, *FAST) as server:
        models.save(models.dense(), folder / "m/2/model.onnx")
        eventually(lambda: server.states("m") == {"2": "ready"})
        (row,) = server.get("/models").json()["models"]
        assert 'the input "x" is float32 [-1, 64], and was float32 [-1, 2]' in row["warning"]
        assert row["warning"] in server.log


def test_load_and_unload_do_what_they_say(folder):
    publish(folder, 2)
    with serving(folder, "--poll-interval", 0) as server:
        server.post("/models/m/load", json={"version": 1}).raise_for_status()
        assert served_version(server, version=1) == 1
        server.post("/models/m/unload", json={"version": "1"}).raise_for_status()
        assert server.states("m") == {"2": "ready"}
        assert_error(server.post("/models/m/unload", json={"verison": 1}), 400, 'did you mean "version"')
        assert_error(server.post("/models/m/unload?Version=1"), 400, 'did you mean "version"')
        assert_error(server.post("/models/m/load?version=2", json={"version": 1}), 400, "both")
        for verb in ("load", "unload"):
            assert_error(server.post(f"/v2/repository/models/m/{verb}", json={"version": 1}), 400, "version")
        (folder / "m/model.toml").write_text("clones = ")
        for path in ("/models/m/load", "/v2/repository/models/m/load"):
            assert_error(server.post(path), 409, "not valid TOML")
        assert served_version(server) == 2


def test_a_version_that_loads_but_cant_run_is_not_switched_in(folder):
    broken = models.build("(float[N, 2] x) => (float[?] y) { y = Reshape(x, to) }", to=np.int64([7]))
    with serving(folder, *FAST) as server:
        models.save(broken, folder / "m/2/model.onnx")
        eventually(lambda: "trial run failed" in errors(server))
        assert served_version(server) == 1


def test_the_settings_file_is_watched(folder):
    publish(folder, 2)
    with serving(folder, *FAST) as server:
        (folder / "m/model.toml").write_text("version = 1\nkeep_versions = 2")
        eventually(lambda: served_version(server) == 1)
        assert served_version(server, version=2) == 2
        (folder / "m/model.toml").write_text("verison = 2")
        eventually(lambda: 'did you mean "version"' in errors(server))
        assert served_version(server) == 1


def test_a_kubernetes_volume_and_an_empty_start(tmp_path):
    with serving(tmp_path, *FAST) as server:
        assert server.get("/readyz").status_code == 503
        (tmp_path / "m.onnx").symlink_to("..data/m.onnx")
        for factor in (2, 3):
            models.save(models.scale(factor), tmp_path / f"..{factor}/m.onnx")
            (tmp_path / "..next").symlink_to(f"..{factor}")
            (tmp_path / "..next").replace(tmp_path / "..data")
            eventually(lambda k=factor: server.predict("m", [[1, 1]]).json().get("outputs") == {"y": [[k, k]]})
        assert server.get("/readyz").status_code == 200


def test_loading_and_unloading_by_hand(folder):
    models.save(models.scale(9), folder.with_name("sibling.onnx"))
    with serving(folder, "--poll-interval", 0) as server:
        assert server.post("/models/m/unload").json()["models"][0]["state"] == "unloaded"
        assert_error(server.predict("m", [[1, 1]]), 503, "unloaded")
        publish(folder, 2)
        server.post("/models/m/load").raise_for_status()
        server.post("/models/m/load?version=1").raise_for_status()
        assert (served_version(server), served_version(server, version=1)) == (2, 1)
        server.post("/models/m/unload?version=2").raise_for_status()
        assert server.states("m") == {"1": "ready"}
        (folder / "bad.onnx").touch()
        assert_error(server.post("/models/bad/load"), 409, "failed to load", "empty")
        for name in ("..%2Fsibling", "sibling", "%2Fetc"):
            assert_error(server.post(f"/models/{name}/load"), 404)


def test_editing_a_timeout_reloads_nothing(tmp_path):
    with serving(models.save(models.slow(), tmp_path / "m.onnx"), *FAST) as server:
        (tmp_path / "m.toml").write_text("timeout = 0.05")
        eventually(lambda: "0.05 seconds" in server.predict("m", [10**12], timeout=0.3).json()["error"])
        assert server.metric("modelpool_loads_total", outcome="loaded") == 1


def test_an_unloaded_model_stays_so_when_its_folder_returns(folder):
    with serving(folder, *FAST) as server:
        server.post("/models/m/unload").raise_for_status()
        hidden = folder.rename(folder.with_name("hidden"))
        eventually(lambda: not server.states("m"))
        hidden.rename(folder)
        eventually(lambda: server.states("m") == {"1": "unloaded"})
        assert_error(server.predict("m", [[1, 1]]), 503, "unloaded")


def test_a_load_that_ran_out_of_descriptors_is_tried_again(folder):
    with serving(folder, *FAST, "--isolate", "--clones", 1) as server:
        process = psutil.Process(server.process.pid)
        assert served_version(server) == served_version(server) == 1  # so no worker is starting, with files open
        usual = process.rlimit(psutil.RLIMIT_NOFILE)
        process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + 4, usual[1]))
        publish(folder, 2)
        eventually(lambda: "is tried again" in errors(server))
        process.rlimit(psutil.RLIMIT_NOFILE, usual)
        eventually(lambda: served_version(server) == 2)


def test_weights_that_are_overwritten_in_place_harm_no_answer(tmp_path):
    rows, options = np.ones((1, 256), np.float32), {"save_as_external_data": True, "location": "weights"}
    summed = models.build(
        "(float[N, 256] x) => (float[256, 256] y) { y = Add(x, w) }", w=np.ones((256, 256), np.float32)
    )
    with serving(models.save(summed, tmp_path / "m.onnx", **options), *FAST, "--cache-size", 0) as server:
        (tmp_path / "weights").write_bytes(b"")
        eventually(lambda: "is empty" in errors(server))
        assert server.outputs("m", rows.tolist())["y"][-1][-1] == 2
        (tmp_path / "weights").write_bytes(np.full((256, 256), 5, np.float32).tobytes())
        eventually(lambda: server.outputs("m", rows.tolist())["y"][-1][-1] == 6)


def test_requests_wait_while_versions_take_turns_in_a_tight_budget(folder):
    size = publish(folder, 2).stat().st_size
    with serving(folder, *FAST, "--memory-budget", size) as server, traffic(lambda: served_version(server)):
        for change, version in [
            (lambda: (folder / "m/model.toml").write_text("version = 1"), 1),
            ((folder / "m/model.toml").unlink, 2),
            (lambda: publish(folder, 3), 3),
            (lambda: server.post("/models/m/unload?version=3").raise_for_status(), 2),
            (lambda: shutil.rmtree(folder / "m/2"), 1),
        ]:
            change()
            eventually(lambda version=version: served_version(server) == version)


def test_folders_that_are_nearly_right_are_served_or_listed_with_advice(folder):
    models.save(models.scale(7), folder / "archive/2023/fraud.onnx")
    models.save(models.scale(7), folder / "decimal/0.1/model.onnx")
    with serving(folder, "--strict-readiness") as server:
        assert (server.outputs("m", [[1, 1]]), server.outputs("archive", [[1, 1]])) == (
            {"y": [[1, 1]]},
            {"y": [[7, 7]]},
        )
        assert 'move it to "decimal/1/model.onnx"' in errors(server)
        assert server.get("/readyz").is_success
