"""Each example, started by its own command, against the same computation in a plain script."""

import io
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from sentence_transformers import SentenceTransformer

from support.programs import ROOT
from support.server import serving


@contextmanager
def example(name, tmp_path):
    home = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # `serving` adds the word serve, which the script has already.
    with serving(command=["sh", "-c", f'shift; exec "{home}/serve" "$@"', "sh"], env=path, wait=900) as server:
        yield server, home


def test_fraud(tmp_path):
    rows = pd.DataFrame({"amount": [900.0, 35, 70], "usual_amount": [40.0, 40, 9], "country": ["FR", "de", "us"]})
    with example("fraud", tmp_path) as (server, home):
        answer = server.post("/predict", json={"instances": rows.to_dict("records")}).json()
    features = pd.DataFrame(
        {"surprise": np.log(rows["amount"] / rows["usual_amount"]), "country": rows["country"].str.upper()}
    )
    risk = skops.io.load(home / "model.skops").predict_proba(features)[:, 1]
    assert (answer["model"], answer["outputs"]) == (
        "fraud",
        {"risk": pytest.approx(risk, abs=1e-12), "block": list(risk >= 0.8)},
    )
    assert set(answer["outputs"]["block"]) == {True, False}


def test_topics(tmp_path):
    texts = ["The keeper saved a penalty.", "Bond yields rose."]
    with example("topics", tmp_path) as (server, home):
        outputs = server.outputs(None, {"text": texts})
    unnormalised = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    del unnormalised[2]
    expected = skops.io.load(home / "models/classifier.skops").predict_proba(unnormalised.encode(texts))
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-4)
    assert outputs["label"] == ["sport", "money"]


def test_detection(tmp_path, request):
    if not request.config.getoption("--every-model"):
        pytest.skip("its export takes minutes; pass --every-model")
    content = Path(get_sample_data("grace_hopper.jpg", asfileobj=False)).read_bytes()
    with example("detection", tmp_path) as (server, home):
        objects = server.post("/predict", content=content).json()["outputs"]["objects"]
    image, processor = (
        Image.open(io.BytesIO(content)),
        transformers.AutoImageProcessor.from_pretrained(home / ".original"),
    )
    model = transformers.AutoModelForObjectDetection.from_pretrained(home / ".original")
    with torch.no_grad():
        (found,) = processor.post_process_object_detection(
            model(**processor(image, return_tensors="pt")), 0.9, [image.size[::-1]]
        )
    assert [one["label"] for one in objects] == [model.config.id2label[int(label)] for label in found["labels"]]
    assert {"person", "tie"} <= {one["label"] for one in objects}
    np.testing.assert_allclose([one["score"] for one in objects], found["scores"], atol=1e-4)
    np.testing.assert_allclose([one["box"] for one in objects], found["boxes"], atol=0.05)
