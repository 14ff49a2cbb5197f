import json
import subprocess

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from modelpool.service import Settings, create_app
from modelpool.service.inference.state import DEMO
from support import models
from support.server import assert_error, run_cli, serving


def test_the_demo_answers_the_printed_curl():
    with serving() as server:
        assert 'input "X": float32 [-1, 64]' in server.log
        command = next(line for line in server.log.splitlines() if "curl" in line)
        answer = json.loads(subprocess.check_output(command, shell=True))["outputs"]
        assert server.get("/readyz").status_code == 200
    expected = models.direct(DEMO, dict(np.load(DEMO.with_suffix(".example.npz"))))
    np.testing.assert_equal(np.float32(answer["probabilities"]), expected["probabilities"])


def test_settings_come_from_the_file_then_flags_then_the_environment(tmp_path):
    for name in "ab":
        models.save(models.scale(2), tmp_path / f"{name}.onnx")
    (tmp_path / "b.toml").write_text("clones = 5")
    env = {"MODELPOOL_CLONES": "3", "MODELPOOL_BATCHING": "off", "MODELPOOL_DEFAULT_MODEL": "b"}
    with serving(tmp_path, "--clones", 4, env=env) as server:
        assert [server.meta(name)["pool"]["clones"] for name in "ab"] == [4, 5]
        assert not server.meta("a")["pool"]["batching"]
        assert server.post("/predict", json={"inputs": [[1, 2]]}).json()["model"] == "b"


@pytest.mark.parametrize(("flags", "readiness"), [([], 200), (["--strict-readiness"], 503)])
def test_a_broken_model_in_a_folder(tmp_path, flags, readiness):
    models.save(models.scale(2), tmp_path / "good/2/model.onnx")
    models.save(models.scale(3), tmp_path / "good/3/model.onnx").write_bytes(b"")
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with serving(tmp_path, *flags) as server:
        assert server.states("good") == {"2": "ready", "3": "failed"}
        assert server.outputs("good", [[1, 2]])["y"] == [[2, 4]]
        assert_error(server.predict("bad", [1]), 503, "Git LFS")
        assert server.get("/readyz").status_code == readiness


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{}/missing.onnx"], "doesn't exist"),
        (["{}/empty.onnx"], "is empty"),
        (["--max-body", "lots"], 'setting "max_body"'),
        (["--default-model", "digit"], 'did you mean "digits"'),
    ],
)
def test_a_wrong_start_exits_with_the_cause(tmp_path, arguments, cause):
    (tmp_path / "empty.onnx").touch()
    result = run_cli("serve", "--port", 0, *(argument.format(tmp_path) for argument in arguments))
    assert result.returncode == 1
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_inspect(zoo):
    printed = " ".join(run_cli("inspect", zoo / "two_inputs.onnx").stdout.split())
    assert "input a float32 [N, 2]" in printed
    assert "output diff float32 [N, 2]" in printed


def test_predict(server, tmp_path):
    np.save(tmp_path / "row.npy", [[1, 2]])
    (tmp_path / "row.json").write_text('{"inputs": [[1, 2]]}')
    for name in ("row.npy", "row.json"):
        result = run_cli("predict", "café au lait", tmp_path / name, "--url", server.url)
        assert json.loads(result.stdout)["outputs"] == {"y": [[2, 4]]}
    result = run_cli("predict", "forest", tmp_path / "row.npy", "--url", server.url)
    assert result.returncode == 1
    assert "expected shape [-1, 64]" in result.stderr


def test_the_app_can_be_mounted(zoo):
    outer = FastAPI()
    outer.mount("/ml", create_app(zoo / "two_inputs.onnx"))
    with TestClient(outer) as client:
        reply = client.post("/ml/predict", json={"inputs": {"a": [[1, 2]], "b": [[3, 4]]}})
        assert reply.json()["outputs"]["sum"] == [[4, 6]]
        assert client.get("/ml/models/two_inputs/meta").json()["state"] == "ready"
        assert_error(client.get("/ml/nothing"), 404, "unknown route")


def test_the_variables_of_a_kubernetes_service_named_modelpool(monkeypatch):
    link = "tcp://10.96.0.7:80"
    env = {
        "PORT": link,
        "PORT_80_TCP": link,
        "PORT_80_TCP_PORT": "80",
        "SERVICE_HOST": "10.96.0.7",
        "SERVICE_PORT": "80",
    }
    for name, value in env.items():
        monkeypatch.setenv(f"MODELPOOL_{name}", value)
    assert (Settings().host, Settings().port) == ("127.0.0.1", 8000)
    with serving() as server:
        assert server.get("/readyz").is_success


def test_a_test_client_with_and_without_a_lifespan(zoo):
    app = create_app(zoo / "slow.onnx", zoo / "lookup.onnx")

    def ask(client):
        return [
            client.post(f"/models/{name}/predict", json={"inputs": [1]}).status_code for name in ("slow", "lookup") * 3
        ]

    assert ask(TestClient(app)) == [200] * 6
    for _ in range(2):
        with TestClient(app) as client:
            assert ask(client) == [200] * 6
    assert ask(TestClient(app)) == [200] * 6


def test_a_mounted_app_says_why_its_model_failed(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"not a model")
    outer = FastAPI()
    outer.mount("/ml", create_app(tmp_path / "m.onnx"))
    with TestClient(outer) as client:
        for _ in range(2):
            assert_error(client.post("/ml/predict", json={"inputs": [1]}), 503, "not an ONNX model")
