import gzip
import json
import shutil

import numpy as np
import psutil
import pytest

from modelpool.service.inference.state import DEMO
from support import models
from support.server import assert_error, eventually, npz, run_cli, serving
from support.traffic import traffic
from support.training import held_out, shifted_digits

QUICK = ("--poll-interval", 0.05)
FOR_A_LONG_TIME = "epochs=10000&patience=10000"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "models/digits/1").mkdir(parents=True)
    shutil.copy(DEMO, tmp_path / "models/digits/1/model.onnx")
    return tmp_path / "models/digits"


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def start(server, query="", **request):
    reply = server.post(f"/models/digits/train?{query}", **request or {"content": npz(**shifted_digits())})
    assert reply.status_code == 202, reply.text
    return str(reply.url.join(reply.headers["location"]))


def ended(server, job):
    return eventually(lambda: (found := server.get(job).json())["state"] != "running" and found)


def test_the_command_recovers_shifted_digits(tmp_path):
    data, out = shifted_digits(), tmp_path / "new folder/trained.onnx"
    np.savez(tmp_path / "data.npz", **data)
    printed = run_cli("train", DEMO, tmp_path / "data.npz", "-o", out)
    rows = held_out(len(data["X"]))
    before, after = (
        (models.direct(file, {"X": data["X"][rows]})["label"] == data["labels"][rows]).mean() for file in (DEMO, out)
    )
    assert before < 0.6 < 0.85 <= after
    assert f"{before:.1%}" in printed.stdout.partition("After")[0]
    assert f"{after:.1%}" in printed.stdout.partition("After")[2]
    assert "held-out loss" in printed.stderr
    assert [*out.parent.iterdir()] == [out]


def test_the_commands_name_what_cannot_be_trained(tmp_path, zoo):
    np.savez(data := tmp_path / "data.npz", **shifted_digits())
    for model, flags, message in [
        (zoo / "forest.onnx", [], "stops at operator 0, TreeEnsembleClassifier"),
        (DEMO, ["--learning-rate", "1e6"], "diverged"),
        (DEMO, ["--validation", "1"], '"validation"'),
        (zoo / "dense.onnx", ["-o", zoo / "dense.onnx"], "overwrite the original"),
    ]:
        failed = run_cli("train", model, data, "-o", tmp_path / "out.onnx", *flags)
        assert (failed.returncode, message in failed.stderr, "Traceback" in failed.stderr) == (1, True, False)
    assert [*tmp_path.iterdir()] == [data]
    assert (
        "650 weights can be trained; training stops at operator 3, Relu"
        in run_cli("inspect", DEMO, "--layers", 1).stdout
    )
    assert "operator 0, TreeEnsembleClassifier" in run_cli("inspect", zoo / "forest.onnx", "--trainable").stdout


def test_train_try_promote_and_roll_back_under_traffic(home):
    row, original = shifted_digits()["X"][:1], files_in(home)

    def ask(version=None):
        reply = server.predict("digits", row.tolist(), version=version).raise_for_status().json()
        return reply["version"], tuple(np.float32(reply["outputs"]["probabilities"][0]))

    def is_right(version, probabilities):
        expected = models.direct(home / version / "model.onnx", {"X": row})["probabilities"][0]
        return np.allclose(probabilities, expected, rtol=1e-3)

    with serving(home.parent, *QUICK) as server, traffic(ask, 1) as answers:
        job = ended(server, start(server, "layers=2&epochs=3"))
        assert (job["state"], job["version"], len(job["epochs"])) == ("succeeded", "2", 3)
        assert server.states("digits") == {"1": "ready", "2": "unloaded"}
        assert (ask("2")[0], ask()[0]) == ("2", "1")
        assert {version for version, _ in answers} == {"1"}

    with serving(home, *QUICK, "--cache-size", 0) as server, traffic(ask, 2) as answers:
        [candidate] = server.get("/models/digits/candidates").json()["candidates"]
        record = candidate["training"]
        assert (record["parent"], record["settings"]["layers"], record["report"]) == ("1", 2, job["report"])
        assert ask()[0] == "1"
        with traffic(lambda: ask("2"), 2) as named:
            assert server.post("/models/digits/versions/2/promote").json()["models"][0]["version"] == "2"
            assert ask()[0] == "2"
        assert server.predict("digits", row.tolist(), trace=True).json()["trace_id"]
        assert_error(server.post("/models/digits/versions/2/promote"), 409, "not a candidate")
        (home / "model.toml").write_text("version = 1")
        eventually(lambda: ask()[0] == "1")
        eventually(lambda: "2" not in server.states("digits"))
    assert all(is_right(*answer) for answer in {*answers, *named})

    (home / "model.toml").unlink()
    with serving(home.parent) as server:
        assert server.states("digits") == {"2": "ready"}
    assert original.items() <= files_in(home).items()


def test_a_job_that_does_not_finish_leaves_only_its_record(home):
    original, data = files_in(home), shifted_digits()
    with serving(home.parent, "--max-training-data", "1MB") as server:
        for query, body, status, message in [
            ("", npz(X=data["X"], labels=data["labels"] + 1), 400, "unknown label 10; the model's classes are 0 to 9"),
            ("", json.dumps({"inputs": [[0] * 64] * 2, "labels": [1, None]}), 400, "got null"),
            ("epoch=3", b"", 400, 'did you mean "epochs"'),
            ("", bytes(1_000_001), 413, "--max-training-data"),
        ]:
            assert_error(server.post(f"/models/digits/train?{query}", content=body), status, message)
        as_json = "\ufeff" + json.dumps({"inputs": {"X": data["X"].tolist()}, "labels": data["labels"].tolist()})
        packed = {"content": gzip.compress(as_json.encode()), "headers": {"content-encoding": "gzip"}}
        assert "diverged" in ended(server, start(server, "learning_rate=1e6", **packed))["error"]

        job = start(server, FOR_A_LONG_TIME)
        assert_error(server.post("/models/digits/train", content=b"{}"), 409, "another job is running")
        [worker] = server.workers()
        assert worker.nice() == 19
        eventually(lambda: server.get(job).json()["epochs"])
        assert server.delete(job).json()["state"] == "cancelled"
        assert not worker.is_running()

        job = start(server, FOR_A_LONG_TIME)
        server.workers()[0].kill()
        assert "died" in ended(server, job)["error"]
        assert_error(server.delete(job), 409, "already failed")

        start(server, FOR_A_LONG_TIME)
        [worker] = server.workers()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    shutil.rmtree(home / ".jobs")
    assert files_in(home) == original


def test_what_cannot_be_trained_or_promoted_says_why(home):
    shutil.copy(DEMO, home.parent / "lone.onnx")
    models.save(models.forest(), home.parent / "forest/1/model.onnx")
    for folder in ("candidates/2", "3", "candidates/4", "candidates/5"):
        shutil.copytree(home / "1", home / folder)
    (home / "candidates/4/model.onnx").write_bytes(b"broken")
    with serving(home.parent, *QUICK) as server:
        assert_error(server.post("/models/lone/train"), 409, 'move "lone.onnx" to "lone/1/model.onnx"')
        assert_error(server.post("/models/forest/train"), 409, "TreeEnsembleClassifier")
        assert_error(server.post("/models/digits/versions/2/promote"), 409, "a higher version, 3")
        assert_error(server.post("/models/digits/versions/4/promote"), 409, "failed to load")
        assert_error(server.post("/models/digits/versions/9/promote"), 404, "unknown version")
        (home / "model.toml").write_text("version = 3")
        assert_error(server.post("/models/digits/versions/5/promote"), 409, "pin version 3")
        assert server.meta("digits")["versions"] == ["3"]


def test_a_new_candidate_inherits_nothing_from_a_deleted_one(home):
    for version in ("2", "3"):
        models.save(models.dense(), home / f"candidates/{version}/model.onnx")
    np.savez(home / "1/example.npz", X=np.ones((1, 64), np.float32))
    with serving(home.parent, "--poll-interval", 0) as server:
        assert server.get("/v2/models/digits/versions/2/ready").is_success
        assert "y" in server.outputs("digits", [[0] * 64], version="2")
        server.post("/models/digits/unload?version=3").raise_for_status()
        shutil.rmtree(home / "candidates")
        for version in ("2", "3"):
            assert ended(server, start(server, "epochs=1"))["version"] == version
            assert "label" in server.outputs("digits", [[0] * 64], version=version)
        assert server.get("/models/digits/example?version=3").json()["inputs"]["X"] == [[1] * 64]


@pytest.mark.parametrize("room", [1, 2])
def test_candidates_give_way_under_a_budget(tmp_path, room):
    for factor, folder in enumerate(("a/1", "a/candidates/2", "a/candidates/3", "b/1"), 1):
        size = models.save(models.scale(factor), tmp_path / folder / "model.onnx").stat().st_size
    with serving(tmp_path, "--memory-budget", room * size + 10, "--timeout", 600) as server:
        for version in (2, 3, 2):
            reply = server.predict("a", [[1, 1]], version=version)
            if room == 1:
                assert_error(reply, 429, "--memory-budget")
            else:
                assert reply.json()["outputs"]["y"] == [[version, version]]
        assert server.post("/models/a/versions/3/promote").status_code == (409 if room == 1 else 200)
        for model, factor in (("b", 4), ("a", 1 if room == 1 else 3)):
            assert server.outputs(model, [[1, 1]])["y"] == [[factor, factor]]
        if room == 2:
            assert server.states("a") == {"3": "ready", "2": "unloaded"}


def test_a_job_that_cannot_write_says_why(home):
    with serving(home.parent) as server:
        (home / "candidates").touch()
        assert "can't be changed" in ended(server, start(server, "epochs=1"))["error"]
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (10_000, 10_000))
        assert_error(server.post("/models/digits/train", content=npz(**shifted_digits())), 409, "File too large")
