"""Push, shadow, canary, promote, roll back and discard, on a folder."""

import io
import json
import pickle
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import joblib
import numpy as np
import pytest
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime import ConflictError, InvalidInputError
from modelpool.service import Client, ForbiddenError
from modelpool.service.client.packing import Package
from modelpool.service.errors import UnreachableError
from support import models, reading_handler, tasks
from support.server import COMMAND, assert_error, eventually, run_cli, serving
from support.traffic import traffic

USERS_LINES = "# mine\r\ntimeout = 30 # seconds\r\n"
LINEAR = """(float[N, 3] x) => (float[N, 3] scores, int64[N] label) {
    scores = Mul(x, w)  label = ArgMax<axis = 1, keepdims = 0>(scores)
}"""


def linear(path, weights):
    return models.save(models.build(LINEAR, w=np.float32(weights)), path)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def tar(name, content=b"x", **fields):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo(name)).size = 0 if fields else len(content)
        for field, value in fields.items():
            setattr(member, field, value)
        archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("releases")


@pytest.fixture(scope="module")
def server(home, tmp_path_factory):
    lone = models.save(models.scale(1), tmp_path_factory.mktemp("lone") / "lone.onnx")
    with serving(home, lone, "--max-push", "1MB", "--poll-interval", "0.1", "--access-log", "--trust-models") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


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


@pytest.mark.slow
def test_the_shadows_figures_are_those_computed_offline(server, client, tmp_path):
    weights, rows = np.float32([[1, 1, 1], [1, 1.5, 1]]), np.random.default_rng(0).random((30, 3), np.float32)
    rows[:10, 1] = 0
    assert [client.push("shade", linear(tmp_path / "m.onnx", one)).candidate for one in weights] == [False, True]
    client.shadow("shade", 2)
    old, new = rows * weights[0], rows * weights[1]
    for number, row in enumerate(rows):
        while client.release("shade").trial.compared == number:  # a busy moment skips it
            skipped = client.release("shade").trial.skipped
            reply = server.post(
                "/models/shade/predict", json={"inputs": [row.tolist()]}, headers={"x-request-id": f"r{number}"}
            )
            assert reply.json()["version"] == "1"
            eventually(lambda: (trial := client.release("shade").trial).compared + trial.skipped > number + skipped)  # noqa: B023
    trial, gaps, changed = client.release("shade").trial, np.abs(old - new), (old.argmax(1) != new.argmax(1)).sum()
    scores, cosines = (
        trial.outputs["scores"],
        (old * new).sum(1) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1),
    )
    assert (trial.compared, trial.differed, trial.outputs["label"].labels_changed, scores.labels_changed) == (
        30,
        20,
        changed,
        changed,
    )
    assert (scores.largest_difference, scores.mean_difference, scores.least_cosine) == pytest.approx(
        (gaps.max(), gaps.mean(), cosines.min())
    )
    assert (trial.worst, trial.latency_ms.keys()) == (
        [f"r{at}" for at in np.argsort(-gaps.max(1))[:10]],
        {"default", "candidate"},
    )
    gates = [("--max-differed", 0.7), ("--max-differed", 0.6), ("--min-compared", 31)]
    assert [run_cli("status", "shade", *gate, "--url", server.url).returncode for gate in gates] == [0, 1, 1]


def test_a_canary_answers_its_share_and_a_key_keeps_its_side(server, client, tmp_path):
    for factor in (1, 2):
        client.push("bird", models.save(models.scale(factor), tmp_path / "m.onnx"))
    client.canary("bird", 2, share=0.25)

    def sides(**options):
        headers = [{"x-routing-key": f"user {number}"} for number in range(200)]
        return [
            server.post("/models/bird/predict", json={"inputs": [[1, 1]], **options}, headers=one).json()["version"]
            for one in headers
        ]

    first = sides()
    assert (first == sides(), 35 < first.count("2") < 65, set(sides(version=1))) == (True, True, {"1"})
    assert server.metric("modelpool_requests_total", model="bird", version="2") == 2 * first.count("2")
    assert (server.metric("modelpool_requests_total", model="bird"), "(version 2)" in server.log) == (600, True)
    client.discard("bird", 2)
    assert (set(sides()), client.release("bird").trial, client.candidates("bird")) == ({"1"}, None, [])


def test_the_default_answers_for_a_canary_that_fails(server, client, home):
    for place, body in (("1", "return {'y': x}"), ("candidates/2", "return {'y': -x if x < 5 else [][0]}")):
        (home / "code" / place).mkdir(parents=True)
        (home / "code" / place / "handler.py").write_text(f"def predict(x: int):\n    {body}")
    eventually(lambda: server.states("code").get("1") == "ready")
    client.canary("code", 2, share=1)
    assert [server.outputs("code", x)["y"] for x in (1, 7)] == [-1, 7]
    assert ((trial := client.release("code").trial).answered, trial.failed) == (1, 1)
    (home / "code/candidates/3").mkdir()
    (home / "code/candidates/3/handler.py").write_text("def predict(")
    assert "SyntaxError" in client.canary("code", 3, share=1).trial.error
    assert (server.outputs("code", 1)["y"], client.release("code").trial.failed) == (1, 1)


def test_a_canary_gets_columns_in_its_own_order_and_must_give_the_same_outputs(server, client, tmp_path):
    for number, (names, weights, output) in enumerate(
        [("ab", [100, 1], "y"), ("ba", [1, 100], "y"), ("ab", [1, 1], "z")]
    ):
        graph = f"(float[N, 2] x) => (float[N] {output}) {{ {output} = MatMul(x, w) }}"
        models.save(models.build(graph, w=np.float32(weights)), tmp_path / f"{number}/model.onnx")
        signature = {"inputs": json.dumps([{"name": name, "type": "float"} for name in names])}
        (tmp_path / f"{number}/MLmodel").write_text(
            json.dumps({"flavors": {"onnx": {"data": "model.onnx"}}, "signature": signature})
        )
        client.push("order", tmp_path / str(number))
    for version, answerer, change in ((2, "2", "in another order"), (3, "1", 'the output "y" is gone')):
        with pytest.raises(ConflictError, match=change):
            client.canary("order", version, share=1)
        client.canary("order", version, share=1, force=True)
        reply = server.post("/models/order/predict", json={"instances": [{"a": 1, "b": 2}]}).json()
        assert (reply["version"], reply["outputs"]) == (answerer, {"y": [102]})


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


def graph(inputs="float[N, 2] x", outputs="float[N, 2] y", body="y = Identity(x)"):
    return lambda folder: models.save(models.build(f"({inputs}) => ({outputs}) {{ {body} }}"), folder / "model.onnx")


def zipmap(*classes):
    body = f"y = ai.onnx.ml.ZipMap<classlabels_strings = {json.dumps(classes)}>(x)"
    return graph(outputs="seq(map(string, float)) y", body=body)


def labelled(*labels):
    return lambda folder: tasks.classifier(folder, labels)


CHANGES = {
    "nothing": (graph(), graph(body="y = Neg(x)"), None, False),
    "name": (graph(), graph("float[N, 2] z", body="y = Neg(z)"), 'the input "x" is gone', True),
    "width": (graph(), graph("float[N, 3] x", "float[N, 3] y"), "[-1, 3], and was float32 [-1, 2]", True),
    "rows": (graph(), graph("float[1, 2] x", "float[1, 2] y"), "[1, 2], and was", True),
    "precision": (graph(), graph("double[N, 2] x", "double[N, 2] y"), "is float64", False),
    "whole": (graph(), graph("int64[N, 2] x", body="y = Cast<to = 1>(x)"), "is int64", True),
    "more": (graph(), graph(outputs="float[N, 2] y, float[N, 2] z", body="y = Neg(x) z = Abs(x)"), "is new", False),
    "classes": (zipmap("no", "yes"), zipmap("yes", "no"), 'in another order: ["yes", "no"]', True),
    "labels": (labelled("bad", "good"), labelled("good", "bad"), 'in another order: ["good", "bad"]', True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_candidate_lists_its_changes_and_needs_force_if_they_break_callers(server, client, home, name):
    old, new, change, breaks = CHANGES[name]
    old(home / f".{name}/1")
    new(home / f".{name}/candidates/2")
    (home / f".{name}").rename(home / name)
    client.load(name)
    (candidate,) = server.get(f"/models/{name}/candidates").json()["candidates"]
    assert (candidate["needs_force"], candidate["error"]) == (breaks, None)
    assert change in " ".join(candidate["changes"]) if change else candidate["changes"] == []
    for order in ("canary?share=1", "promote") if breaks else ():
        assert_error(server.post(f"/models/{name}/versions/2/{order}"), 409, change, "--force")
        assert (client.release(name).default, client.release(name).trial) == ("1", None)
    if name == "name":
        assert run_cli("promote", name, 2, "--force", "--url", server.url).returncode == 0
    else:
        client.promote(name, 2, force=breaks)
    assert client.release(name).default == "2"


def test_a_handler_keeps_its_files_through_each_release_on_every_server(server, client, home):
    for name, text in reading_handler.FILES.items():
        (path := home / ".reads" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (home / ".reads").rename(home / "reads")
    with serving(home / "reads", "--trust-models", "--poll-interval", 0.5) as replica:
        reading_handler.release_under_traffic(client, server, replica)
        eventually(lambda: not (home / "reads/2").exists() and not [*(home / "reads/candidates").iterdir()])
    assert (home / "reads/withdrawn/2/number.txt").read_text() == "2"


def test_a_first_push_that_is_killed_leaves_no_settings(tmp_path):
    """The server dies at the rename that would put the version in place."""
    (home := tmp_path / "models").mkdir()
    models.save(models.scale(1), tmp_path / "new/model.onnx").with_suffix(".toml").write_text("timeout = 7")
    dying = f"""if True:
        import os, runpy, sys
        def die(event, arguments):
            if event == "os.rename" and str(arguments[1]).startswith({str(home / "m")!r}):
                os._exit(9)
        sys.addaudithook(die)
        runpy.run_module("modelpool.service", run_name="__main__")
    """
    with serving(home, command=[COMMAND[0], "-c", dying]) as server, Client(server.url) as client:
        with pytest.raises(UnreachableError):
            client.push("m", tmp_path / "new")
        assert (server.process.wait(), (home / "m").exists()) == (9, False)


def test_a_first_push_brings_the_settings_and_later_ones_must_agree(client, home, tmp_path):
    (settings := models.save(models.scale(1), tmp_path / "model.onnx").with_suffix(".toml")).write_text("timeout = 7")
    assert [client.push("set", tmp_path).version for _ in range(2)] == ["1", "2"]
    assert [*(home / "set").rglob("*.toml")] == [home / "set/model.toml"]
    settings.write_text("timeout = 8")
    with pytest.raises(ConflictError, match="is not the model's"):
        client.push("set", tmp_path)


def test_two_pushes_at_once_get_two_versions(client, tmp_path):
    path = models.save(models.dense(), tmp_path / "m/model.onnx", save_as_external_data=True, location="weights")
    with ThreadPoolExecutor() as threads:
        assert sorted(one.version for one in threads.map(client.push, ["twins"] * 3, [path, path.parent, path])) == [
            "1",
            "2",
            "3",
        ]


@pytest.mark.parametrize(
    ("query", "body", "headers", "status", "cause"),
    [
        ("", tar("../outside.onnx"), {}, 400, "not a name inside"),
        ("", tar("model.onnx", type=tarfile.SYMTYPE, linkname="/etc/hostname"), {}, 400, "is a link"),
        ("", tar("model.onnx", bytes(2_000_000)), {}, 413, "--max-push"),
        ("", tar("notes.txt"), {}, 409, "no model.onnx"),
        ("", b"junk", {}, 400, "tar archive"),
        ("?filename=m.onnx", b"junk", {}, 409, "can't be served"),
        ("?filename=m.onnx", b"junk", {"content-digest": "sha-256=:AAAA:"}, 400, "doesn't match"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_push_leaves_nothing(server, home, query, body, headers, status, cause):
    before = files_in(home)
    assert_error(server.post(f"/models/fresh/versions{query}", content=body, headers=headers), status, cause)
    assert files_in(home) == before


def test_a_push_leaves_no_handler_behind_in_silence(client, tmp_path):
    (tmp_path / "handler.py").write_text("def after(y): return {'y': y}")
    with pytest.raises(InvalidInputError, match=r"name it new\.handler\.py"):
        client.push("behind", models.save(models.scale(1), tmp_path / "new.onnx"))


def test_what_cannot_be_done_says_why(server, client, tmp_path):
    with pytest.raises(ConflictError, match=r"lone file.*NAME/VERSION"):
        client.push("lone", path := models.save(models.scale(2), tmp_path / "m.onnx"))
    client.push("single", path)
    with pytest.raises(ConflictError, match="no earlier version"):
        client.rollback("single")
    with pytest.raises(ConflictError, match="not a candidate"):
        client.discard("single", 1)
    assert_error(server.post("/models/.hidden/versions?filename=m.onnx", content=b"x"), 400, "can't be a model's name")


def test_a_canarys_labels_are_its_own(client, server, home):
    tasks.classifier(home / "mood/1")
    tasks.classifier(home / "mood/candidates/2", tasks.LABELS[::-1])
    eventually(lambda: server.post("/models/mood/load").is_success)
    client.canary("mood", 2, share=1, force=True)
    eventually(lambda: server.predict("mood", {"text": "a cat"}).json()["version"] == "2")
    best = tasks.run_text(tasks.text_graph(3), "a cat").argsort()[::-1]
    (ranked,) = server.post("/models/mood", json={"inputs": "a cat"}).json()
    assert [one["label"] for one in ranked] == [tasks.LABELS[::-1][at] for at in best]


def test_pushed_code_needs_consent(tmp_path):
    path, served = models.save(models.scale(2), tmp_path / "m.onnx"), tmp_path / "served"
    served.mkdir()
    (tmp_path / "m.handler.py").write_text("def after(y): return {'y': y}")
    with serving(served) as server, Client(server.url) as client:
        assert_error(server.post("/models/m/versions?filename=m.pkl", content=pickle.dumps(1)), 403, "--trust-models")
        with pytest.raises(ForbiddenError, match=r"handler\.py"):
            client.push("m", path)
    assert files_in(served) == []


def test_a_promotion_ends_the_canary_of_an_older_version(client, server, tmp_path):
    for factor in (1, 2, 3):
        client.push("stale", models.save(models.scale(factor), tmp_path / "m.onnx"))
    client.canary("stale", 2, share=1)
    client.promote("stale", 3)
    assert (client.release("stale").trial, server.outputs("stale", [[1, 1]])) == (None, {"y": [[3, 3]]})


def test_a_handlers_new_rule_and_another_pooling_are_changes(client, server, home, tmp_path):
    for hint in ("float", "Annotated[float, Field(le=1)]"):
        code = f"from typing import Annotated\nfrom pydantic import Field\ndef predict(x: {hint}): return {{'y': x}}"
        (tmp_path / "handler.py").write_text(code)
        client.push("rules", tmp_path)
    for mode in ("mean", "cls"):
        client.push("pooled", tasks.embedder(tmp_path / mode, {"1_Pooling/config.json": {"pooling_mode": mode}}))
    for name, change in {"rules": "other rules or fields", "pooled": 'pooling is "cls", and was "mean"'}.items():
        with pytest.raises(ConflictError, match=change):
            client.promote(name, 2)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pushed_pickle_takes_only_the_modules_that_it_uses(tmp_path, monkeypatch, protocol):
    steps = f"steps{protocol}"
    scripts = {steps: "import helper\ndef twice(x): return 2 * x", "helper": "", "train": "KEY = 1", "e": "KEY = 2"}
    for name, text in scripts.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    joblib.dump(FunctionTransformer(import_module(steps).twice), tmp_path / "new.joblib", protocol=protocol)
    with tarfile.open(fileobj=io.BytesIO(b"".join(Package(tmp_path / "new.joblib")))) as archive:
        assert sorted(archive.getnames()) == ["helper.py", "model.joblib", f"{steps}.py"]
