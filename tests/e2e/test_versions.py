import shutil
import time

import numpy as np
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
        eventually(lambda: server.states("m") == {"51": "ready"})
    assert len(set(seen)) > 25


def test_a_version_is_left_alone_while_its_weights_are_written(folder):
    staged = folder.with_name("staging") / "model.onnx"
    models.save(models.dense(), staged, save_as_external_data=True, location="weights")
    with serving(folder, *FAST) as server:
        (folder / "m/2").mkdir()
        shutil.copy(staged, folder / "m/2")
        with (folder / "m/2/weights").open("wb", buffering=0) as file:
            for piece in np.split(np.fromfile(staged.with_name("weights"), np.uint8), 16):
                assert served_version(server) == 1
                time.sleep(0.02)
                file.write(piece)
        eventually(lambda: server.states("m") == {"2": "ready"})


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
