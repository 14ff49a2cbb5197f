"""What a push takes, what it refuses, and what a failed one leaves."""

import io
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import joblib
import pytest
from sklearn.preprocessing import FunctionTransformer

from modelpool.runtime import ConflictError, InvalidInputError
from modelpool.service import Client, ForbiddenError
from modelpool.service.client.packing import Package
from modelpool.service.errors import UnreachableError
from support import models
from support.server import COMMAND, assert_error, serving


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def tar(name, content=b"x", **fields):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo(name)).size = 0 if fields else len(content)
        for field, value in fields.items():
            setattr(member, field, value)
        archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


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


def test_pushed_code_needs_consent(tmp_path):
    path, served = models.save(models.scale(2), tmp_path / "m.onnx"), tmp_path / "served"
    served.mkdir()
    (tmp_path / "m.handler.py").write_text("def after(y): return {'y': y}")
    with serving(served) as server, Client(server.url) as client:
        assert_error(server.post("/models/m/versions?filename=m.pkl", content=pickle.dumps(1)), 403, "--trust-models")
        with pytest.raises(ForbiddenError, match=r"handler\.py"):
            client.push("m", path)
    assert files_in(served) == []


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
