"""Folders that an earlier release wrote must open whole.

That release's own commands wrote stored/version-1/, so never write it again with newer code. Only the CPU's name in the
`tuned` line was changed by hand. Version N of `fraud` multiplies by N: 2 and 3 were pushed and promoted, 3 was rolled
back, and 4 was pushed and is in a shadow. Version 2 of `drift` was trained from version 1.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

from modelpool.runtime.system.fingerprint import cpu_identity
from support import models
from support.server import assert_error, eventually, run_cli, serving

STORED = Path(__file__).parent / "stored/version-1"
ROWS = [[1.0, -2.5]]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows_of(server):
    return {(row["name"], row["version"]): row for row in server.get("/models").json()["models"]}


def assert_answers(server, model, place, **options):
    """The stored file in `place` is the one that answers."""
    expected = models.direct(STORED / "models" / model / place / "model.onnx", {"x": np.float32(ROWS)})["y"]
    reply = server.predict(model, ROWS, **options).raise_for_status().json()
    assert reply["version"] == Path(place).name
    np.testing.assert_allclose(reply["outputs"]["y"], expected, rtol=1e-6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With `changed` as a second `fraud` for tests to change, and `tuned-here` as if it were tuned on this CPU."""
    folder = shutil.copytree(STORED / "models", tmp_path_factory.mktemp("stored") / "models")
    shutil.copytree(folder / "fraud", folder / "changed")
    settings = shutil.copytree(folder / "tuned", folder / "tuned-here") / "model.toml"
    settings.write_text(settings.read_text().replace("Another CPU", cpu_identity()))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--poll-interval", 0.05, "--cpus", 2) as server:
        yield server


def test_every_version_is_listed_as_it_was_and_no_file_changes(server, folder):
    names = ("drift", "fraud", "tuned")
    rows = {key: row for key, row in rows_of(server).items() if key[0] in names}
    assert {key: row["candidate"] for key, row in rows.items()} == {
        ("drift", "1"): False,
        ("drift", "2"): True,
        ("fraud", "2"): False,
        ("fraud", "4"): True,
        ("tuned", "1"): False,
    }
    assert [row for row in rows.values() if row["error"] or row["warning"]] == []
    for name in names:
        assert files_in(folder / name).items() >= files_in(STORED / "models" / name).items()


def test_the_default_and_the_candidate_answer_and_the_withdrawn_version_does_not(server):
    assert_answers(server, "fraud", "2")
    assert_answers(server, "fraud", "candidates/4", version="4")
    assert_error(server.predict("fraud", ROWS, version="3"), 404)
    (candidate,) = server.get("/models/fraud/candidates").json()["candidates"]
    assert (candidate["version"], candidate["training"]) == ("4", None)


def test_the_trial_goes_on(server):
    def trial():
        assert_answers(server, "fraud", "2")
        found = server.get("/models/fraud/release").json()["trial"]
        return found and found["compared"] and found

    found = eventually(trial)
    assert (found["version"], found["mode"], found["share"], found["failed"]) == (4, "shadow", 0.25, 0)
    assert found["differed"] == found["compared"]


def test_the_trained_candidate_answers_and_has_its_whole_record(server):
    (candidate,) = server.get("/models/drift/candidates").json()["candidates"]
    record = json.loads((STORED / "models/drift/candidates/2/training.json").read_text())
    assert (candidate["version"], candidate["training"]) == ("2", record)
    assert_answers(server, "drift", "candidates/2", version="2")
    assert_answers(server, "drift", "1")


def test_the_tuned_line_is_used_on_its_own_cpu_only(server):
    tuned = tomllib.loads((STORED / "models/tuned/model.toml").read_text())["tuned"]
    meta = server.meta("tuned-here")
    assert (meta["load"]["tuning"], meta["load"]["precision"]) == ("in use", tuned["precision"])
    assert [meta["pool"][key] for key in ("clones", "threads", "batching")] == [tuned["clones"], tuned["threads"], True]
    assert "Another CPU" in server.meta("tuned")["load"]["tuning"]
    assert_answers(server, "tuned", "1")


def test_releases_go_on_from_where_they_were(server, folder):
    new = models.scale(9).SerializeToString()
    assert server.post("/models/changed/versions?filename=model.onnx", content=new).json()["version"] == "5"
    for route, factor in (("versions/4/promote", 4), ("rollback?from=4", 2), ("rollback?from=2", 1)):
        server.post(f"/models/changed/{route}").raise_for_status()
        assert server.outputs("changed", ROWS)["y"] == np.multiply(ROWS, factor).tolist()
    assert (folder / "changed/model.toml").read_text().startswith("# Written by hand.\nmax_queue = 50\n")

    (folder / "changed/withdrawn/3").rename(folder / "changed/3")
    eventually(lambda: server.outputs("changed", ROWS)["y"] == np.multiply(ROWS, 3).tolist())


def test_the_payload_log_is_replayed(server):
    (log,) = (STORED / "payloads").iterdir()
    for version, differed in ((2, 0), (4, 2)):  # one request is all zeros
        result = run_cli("predict", "fraud", log, "--version", version, "--url", server.url)
        summary = f"3 requests were compared: {differed} differed"
        assert (result.returncode, summary in result.stdout) == (0, True), result.stdout + result.stderr
        assert "for other models" in result.stdout
