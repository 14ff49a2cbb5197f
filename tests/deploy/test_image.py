"""The real Dockerfile, started by its own entry point."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from support import models
from support.containers import builder
from support.old_models import exchanges, save_three_years
from support.programs import ROOT
from support.server import Server, eventually, free_port, run_cli
from support.tutorial import blocks

BOOSTER = """
import lightgbm, numpy
x = numpy.arange(100.0)
booster = lightgbm.train({"verbose": -1}, lightgbm.Dataset(x[:, None], x, feature_name=["x"]), 5)
print(booster.predict([[70]])[0], booster.model_to_string(), sep="\\n")
"""
CALLER = """
import httpx, json, os, subprocess
server = subprocess.Popen(["entrypoint", "serve"], stdout=2, env=os.environ | {"MODELPOOL_HOST": "127.0.0.1"})
try:
    while subprocess.call(["entrypoint", "health"], stderr=subprocess.DEVNULL):
        assert server.poll() is None
    client = httpx.Client(base_url="http://127.0.0.1:8000", timeout=60)
    print(json.dumps([client.post(route, json=body).json() for route, body in CALLS]))
finally:
    server.kill()
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("image")
    image = builder(scratch)
    image.added_bytes = image.build()
    yield image
    image.close()
    shutil.rmtree(scratch, ignore_errors=True)


@pytest.fixture
def start(image, tmp_path):
    @contextmanager
    def start(*arguments, user=None, mounts=None, port=None, host="127.0.0.1", **env):
        if port is None:
            port = env["MODELPOOL_PORT"] = free_port()
        env |= {"MODELPOOL_SHUTDOWN_GRACE": 0, "MODELPOOL_HOST": host}
        with (
            (log := tmp_path / "log").open("w") as output,
            image.run(arguments, user, env, mounts or {}, stdout=output, stderr=output) as process,
            Server(process, log, port, host=host) as server,
        ):
            eventually(server.has_started, 120)
            yield server

    return start


def test_it_adds_little_to_its_base(image):
    print(f"the image adds {image.added_bytes / 1e6:.0f} MB")
    assert 0 < image.added_bytes <= 380e6


def test_the_demo_from_start_to_sigterm(image, start):
    with start() as server:
        inputs = server.get("/models/digits/example").json()["inputs"]
        expected = models.direct(ROOT / "service/demo/digits.onnx", {"X": np.float32(inputs["X"])})
        np.testing.assert_allclose(server.outputs("digits", inputs)["probabilities"], expected["probabilities"], 1e-6)
        assert server.meta("digits")["inputs"][0]["shape"] == [-1, 64]
        assert image.is_healthy()
        image.terminate()
        assert server.process.wait(30) == 0


def test_mounted_models_under_any_user(start, tmp_path):
    pipeline = make_pipeline(TfidfVectorizer()).fit(["good coffee", "bad tea"])
    text = to_onnx(pipeline, initial_types=[("text", StringTensorType([None]))])
    models.save(text, tmp_path / "models/text.onnx")
    models.save(models.scale(3), tmp_path / "models/scale/7/model.onnx")
    with start(user="4321:4321", mounts={"/models": tmp_path / "models"}) as server:
        assert server.outputs("scale", [[1, 2]], trace=True) == {"y": [[3, 6]]}
        assert server.meta("scale")["version"] == "7"
        expected = pipeline.transform(["GOOD Tea"]).toarray()
        np.testing.assert_allclose(server.outputs("text", ["GOOD Tea"])["variable"], expected, 1e-6)
        assert "WARNING" not in server.log


def test_with_no_model_it_is_unhealthy(image, start, tmp_path):
    (tmp_path / "models").mkdir()
    with start(mounts={"/models": tmp_path / "models"}):
        assert not image.is_healthy()


def test_sagemaker_starts_it_with_serve(start, tmp_path):
    models.save(models.scale(3), tmp_path / "unpacked/model.onnx")
    with start("serve", mounts={"/opt/ml/model": tmp_path / "unpacked"}, port=8080) as server:
        assert server.get("/ping").status_code == 200
        assert server.post("/invocations", json={"instances": [[1, 2]]}).json() == {"predictions": [[3, 6]]}


def test_the_health_check_follows_the_host(image, start):
    with start(host="::1"):
        assert image.is_healthy()


# Each of these replaces the image, so they come last.
def test_the_sagemaker_target_reads_roots_files_and_takes_its_port(image, start, tmp_path):
    image.build("--target=sagemaker")
    models.save(models.scale(3), tmp_path / "unpacked/model.onnx").chmod(0o600)
    port = free_port()
    with start(
        "serve", mounts={"/opt/ml/model": tmp_path / "unpacked"}, port=port, SAGEMAKER_BIND_TO_PORT=port
    ) as server:
        assert server.post("/invocations", json={"instances": [[1, 2]]}).json() == {"predictions": [[3, 6]]}
        assert image.is_healthy()


def test_the_gpu_target_has_the_gpu_build(image, start):
    image.build("--target=gpu", "--build-arg=GPU_EXTRAS=")  # without NVIDIA's gigabytes
    with start(MODELPOOL_PROVIDERS="cpu") as server:
        assert server.outputs("digits", [[0] * 64])["label"]
        assert "CUDAExecutionProvider" in image.python("import onnxruntime as o; print(o.get_available_providers())")


def test_the_tutorials_container_with_engines_that_need_system_libraries(image, start, tmp_path):
    training = next(text for language, text in blocks() if language == "python")
    build, run = next(text for _, text in blocks() if text.startswith("docker")).splitlines()
    image.build(f"--build-arg={build.split()[3]},lightgbm,paddle")
    with start():
        assert "Config" in image.python("from paddle import inference; print(inference.Config)")
        script = f"import sys; sys.argv[1:] = '/cache/m', 200\n{training}print(open(path, 'rb').read().hex())"
        (folder := tmp_path / "models/churn/1").mkdir(parents=True)
        (folder / "model.joblib").write_bytes(bytes.fromhex(image.python(script)))
        expected, _, booster = image.python(BOOSTER).partition("\n")
        (tmp_path / "models/boosted.txt").write_text(booster + "\n")
    with start(*run.partition(" modelpool ")[2].split(), mounts={"/models": tmp_path / "models"}) as server:
        assert server.outputs("churn", {"spend": [12.5], "plan": ["basic"]})["label"] == ["leaves"]
        assert [*server.outputs("boosted", {"x": [70]}).values()] == [[pytest.approx(float(expected))]]


def test_a_packed_image_answers_with_no_network(image, tmp_path):
    expected = [*exchanges(save_three_years(tmp_path / "models"))]
    packed = run_cli("pack", tmp_path / "models", "-o", tmp_path / "context", "--trust-models")
    assert not packed.returncode, packed.stderr
    image.build(context=tmp_path / "context")
    replies = json.loads(image.python_with_no_network(f"CALLS = {[one[:2] for one in expected]}{CALLER}"))
    for reply, (_, _, key, answer) in zip(replies, expected, strict=True):
        assert reply.get(key) == answer, reply
