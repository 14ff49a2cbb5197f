"""Hub models through a running server, against sentence-transformers and transformers themselves."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.image_utils import load_image

from modelpool.runtime import MethodSpec, TensorSpec
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.images import PROCESSORS, ImageProcessor
from support.samples import TEXTS, images

PAIRS = [
    *(("How hard did it rain?", text) for text in TEXTS),
    ("", ""),
    *((TEXTS[-1] + more, TEXTS[-1] + "x") for more in ("", "x", "x y")),
]
PICTURES = [*images().values()]


def compare(server, model, columns, expected):
    """Each row alone, then all in one request, then rows and whole requests at once."""
    name, count = model.rpartition("/")[2], len(next(iter(columns.values())))

    def check(rows):
        got = server.outputs(name, {key: [column[row] for row in rows] for key, column in columns.items()})
        assert got.keys() == expected.keys()
        for key, values in expected.items():
            if key == "label":
                assert got[key] == [values[row] for row in rows]
            else:
                np.testing.assert_allclose(got[key], np.asarray(values)[rows], atol=1e-4, rtol=0)

    requests = [*([row] for row in range(count)), list(range(count))]
    for rows in requests:
        check(rows)
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(check, requests))


def labelled(model, inputs):
    with torch.no_grad():
        scores = torch.cat([model(**one).logits for one in inputs]).softmax(1).numpy()
    return {"label": [model.config.id2label[at] for at in scores.argmax(1)], "score": scores.max(1), "scores": scores}


def prepared(model):
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    return [processor(load_image(Image.open(io.BytesIO(content))), return_tensors="pt") for content in PICTURES]


def as_json(contents):
    return {"image": [base64.b64encode(content).decode() for content in contents]}


def test_text_embeddings(hub, embeddings):
    compare(
        hub, embeddings, {"text": TEXTS}, {"embedding": SentenceTransformer(embeddings).encode(TEXTS, batch_size=1)}
    )


def test_reranking(hub, rerank):
    columns = dict(zip(("query", "text"), zip(*PAIRS, strict=True), strict=True))
    compare(hub, rerank, columns, {"score": CrossEncoder(rerank).predict(PAIRS, batch_size=1)})


def test_text_classification(hub, text_classifier):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_classifier)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(text_classifier)
    inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
    compare(hub, text_classifier, {"text": TEXTS}, labelled(model, inputs))


def test_image_classification(hub, image_classifier):
    model = transformers.AutoModelForImageClassification.from_pretrained(image_classifier)
    compare(hub, image_classifier, as_json(PICTURES), labelled(model, prepared(image_classifier)))


def test_image_embeddings(hub, image_embeddings):
    model = transformers.AutoModel.from_pretrained(image_embeddings)
    with torch.no_grad():
        expected = torch.cat([model(**one).pooler_output for one in prepared(image_embeddings)]).numpy()
    compare(hub, image_embeddings, as_json(PICTURES), {"embedding": expected})


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("given", [{}, {"size": 199}, {"size": 400, "do_normalize": False}], ids=str)
def test_each_processor_gives_transformers_own_pixels(tmp_path, name, given):
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{name}ImageProcessor", **given})
    )
    forward = MethodSpec("forward", (TensorSpec("x", "float32", None),), ())
    ours, theirs = ImageProcessor(TaskConfig(tmp_path, TaskSettings()), forward), prepared(tmp_path)
    for content, expected in zip(PICTURES, theirs, strict=True):
        np.testing.assert_array_equal(ours({"image": [content]}, {})["x"], expected["pixel_values"])
