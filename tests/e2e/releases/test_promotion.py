"""Promote, roll back and discard, on a folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelpool.runtime import ConflictError
from modelpool.service import Client
from support import models, reading_handler
from support.server import assert_error, eventually, run_cli, serving
from support.traffic import traffic

USERS_LINES = "# mine\r\ntimeout = 30 # seconds\r\n"


@pytest.mark.slow
def test_the_whole_loop_fails_no_request_and_outlasts_restarts(tmp_path):
    models.save(models.scale(1), (home := tmp_path / "models") / "m/1/model.onnx")
    (home / "m/model.toml").write_bytes(USERS_LINES.encode())

    def cli(*arguments):
        done = run_cli(*arguments, "--url", server.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def factor():
        reply = server.predict("m", [[1, 1]]).raise_for_status().json()
        assert reply["outputs"]["y"][0][0] == int(reply["version"])
        return int(reply["version"])

    with serving(home) as server, traffic(factor, 1):
        assert cli("push", "m", models.save(models.scale(2), tmp_path / "my modèl.ONNX")) == "2\n"
        assert factor() == 1
        assert "canary on 100%" in cli("canary", "m", 2, "--share", 1)
    with serving(home) as server, Client(server.url) as client, traffic(factor, 1):
        eventually(lambda: factor() == 2)
        client.promote("m", 2)
        assert (factor(), client.release("m").trial) == (2, None)
        assert "version 1 is the default" in cli("rollback", "m")
        assert factor() == 1
    with serving(home) as server, Client(server.url) as client:
        assert factor() == 1
        client.promote("m", client.push("m", models.save(models.scale(3), tmp_path / "third.onnx")).version)
        assert factor() == 3
    assert (home / "m/withdrawn/2/model.onnx").exists()
    assert (home / "m/model.toml").read_bytes() == USERS_LINES.encode()


def test_a_rollback_withdraws_the_version_that_answers_and_overwrites_nothing(server, client, home):
    for place in ("1", "2", "3", "withdrawn/3"):
        models.save(models.scale(2), home / ".back" / place / "model.onnx")
    (home / ".back").rename(home / "back")
    eventually(lambda: server.states("back") == {"3": "ready"})
    (home / "back/3/model.onnx").write_text("junk")
    eventually(lambda: server.states("back") == {"3": "failed"})
    client.rollback("back")
    assert (server.states("back"), len([*(home / "back/withdrawn").iterdir()])) == ({"2": "ready"}, 2)


def test_two_rollbacks_of_one_version_withdraw_only_that_one(server, client, tmp_path):
    for factor in (1, 2, 3):
        if (pushed := client.push("once", models.save(models.scale(factor), tmp_path / "m.onnx"))).candidate:
            client.promote("once", pushed.version)
    with ThreadPoolExecutor() as threads:
        replies = [*threads.map(server.post, ["/models/once/rollback?from=3"] * 2)]
    assert sorted(reply.status_code for reply in replies) == [200, 409]
    assert "is not the default; 2 is" in run_cli("rollback", "once", "--from", 3, "--url", server.url).stderr
    assert client.rollback("once", from_version=2)[0].version == "1"


def test_no_number_is_given_twice(server, client, home, tmp_path):
    path = models.save(models.scale(1), home / "count/1/model.onnx")
    models.save(models.scale(2), home / "count/candidates/2/model.onnx")
    client.discard("count", 2)
    client.promote("count", third := client.push("count", path).version)
    client.rollback("count")
    shutil.rmtree(home / "count/withdrawn")
    assert (third, client.push("count", path).version) == ("3", "4")
    assert_error(server.delete("/models/count/candidates/2"), 404, "unknown version")


def test_a_handler_keeps_its_files_through_each_release_on_every_server(server, client, home):
    for name, text in reading_handler.FILES.items():
        (path := home / ".reads" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (home / ".reads").rename(home / "reads")
    with serving(home / "reads", "--trust-models", "--poll-interval", 0.5) as replica:
        reading_handler.release_under_traffic(client, server, replica)
        eventually(lambda: not (home / "reads/2").exists() and not [*(home / "reads/candidates").iterdir()])
    assert (home / "reads/withdrawn/2/number.txt").read_text() == "2"


def test_what_cannot_be_done_says_why(server, client, tmp_path):
    with pytest.raises(ConflictError, match=r"lone file.*NAME/VERSION"):
        client.push("lone", path := models.save(models.scale(2), tmp_path / "m.onnx"))
    client.push("single", path)
    with pytest.raises(ConflictError, match="no earlier version"):
        client.rollback("single")
    with pytest.raises(ConflictError, match="not a candidate"):
        client.discard("single", 1)
    assert_error(server.post("/models/.hidden/versions?filename=m.onnx", content=b"x"), 400, "can't be a model's name")
