"""The product as users get it. These download packages and models, so `make test` leaves them out."""

import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from support import models
from support.programs import ROOT
from support.server import serving


def wheel(folder):
    # By way of the source archive, so that nothing comes from an earlier build.
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("package", [wheel, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_an_install_serves(tmp_path, package):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = [tmp_path / "venv/bin/pip", "install", "--no-compile", "-qc", ROOT / "constraints.txt", package(tmp_path)]
    subprocess.run(install, check=True)
    with serving(command=[tmp_path / "venv/bin/modelpool"]) as server:
        reply = server.post("/predict", content=server.get("/models/digits/example").content)
        assert reply.json()["outputs"]["label"] == [2]
        assert server.get("/docs/swagger-ui.css").is_success
        assert "console/main.js" in server.get("/").text
        for file in (ROOT / "service/console").rglob("*.*"):
            assert server.get(f"/{file.relative_to(ROOT / 'service')}").content == file.read_bytes()


def test_a_model_from_the_hub():
    ids = np.int64([[101, 7592, 102]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    with serving("hf://Xenova/all-MiniLM-L6-v2@main/onnx/model.onnx") as server:
        answer = server.outputs("all-MiniLM-L6-v2", {name: array.tolist() for name, array in inputs.items()})
    expected = models.direct(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)
    np.testing.assert_equal(np.float32(answer["last_hidden_state"]), expected["last_hidden_state"])


def test_the_gpu_recipe_and_the_clash_that_it_avoids(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python, pinned = tmp_path / "venv/bin/python", ["-qc", ROOT / "constraints.txt"]
    subprocess.run([python, "-m", "pip", "install", "--no-compile", *pinned, wheel(tmp_path)], check=True)

    def with_cuda():
        command = [python, "-m", "modelpool.service", "serve", "--port", "0", "--providers", "cuda"]
        hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(command, capture_output=True, text=True, timeout=120, env=hidden).stderr

    assert "run scripts/use-gpu" in with_cuda()
    subprocess.run([ROOT / "scripts/use-gpu", python, ""], check=True)
    assert "a driver or library is missing" in with_cuda()
    with serving(command=[python, "-m", "modelpool.service"]) as server:
        assert server.outputs("digits", [[0] * 64])["label"]
    subprocess.run([python, "-m", "pip", "install", *pinned, "onnxruntime"], check=True)
    assert "are both installed" in with_cuda()


def test_the_readmes_text_example_works_on_the_base_install():
    with serving("hf://Xenova/all-MiniLM-L6-v2") as server:
        (vector,) = server.post("/predict", content='{"inputs": {"text": ["A cat sat."]}}').json()["outputs"][
            "embedding"
        ]
    assert len(vector) == 384
    assert f'"embedding":[[{str(vector[0])[:5]}' in (ROOT / "README.md").read_text()
