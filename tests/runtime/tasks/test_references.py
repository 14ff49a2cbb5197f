"""Models through a running server, against sentence-transformers and transformers themselves."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from transformers.image_utils import load_image

from modelpool.runtime import MethodSpec, TensorSpec
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.detection import BoxFinder
from modelpool.runtime.tasks.image_configs import DETECTORS, PROCESSORS
from modelpool.runtime.tasks.images import ImageProcessor
from support.samples import TEXTS, as_wav, images, recording
from support.server import assert_error

PAIRS = [
    *(("How hard did it rain?", text) for text in TEXTS),
    ("", ""),
    *((TEXTS[-1] + more, TEXTS[-1] + "x") for more in ("", "x", "x y")),
]
PICTURES = [*images().values()]


def assert_same(got, expected):
    """Numbers to within 1e-4, and all else exactly."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(got[key], value)
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, str | int):
        assert got == expected
    else:
        np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-5)


def compare(server, model, columns, expected, **for_all_rows):
    """Each row alone, then all in one request, then rows and whole requests at once."""
    name, count = model.rpartition("/")[2], len(next(iter(columns.values())))

    def check(rows):
        given, wanted = (
            {key: [one[row] for row in rows] for key, one in table.items()} for table in (columns, expected)
        )
        assert_same(server.outputs(name, given | for_all_rows), wanted)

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
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    return [processor(load_image(Image.open(io.BytesIO(content))), return_tensors="pt") for content in PICTURES]


def as_json(contents, name="image"):
    return {name: [base64.b64encode(content).decode() for content in contents]}


def test_text_embeddings(hub, embeddings):
    compare(
        hub, embeddings, {"text": TEXTS}, {"embedding": SentenceTransformer(embeddings).encode(TEXTS, batch_size=1)}
    )


def test_reranking(hub, original, rerank):
    columns = dict(zip(("query", "text"), zip(*PAIRS, strict=True), strict=True))
    compare(hub, rerank, columns, {"score": CrossEncoder(original(rerank)).predict(PAIRS, batch_size=1)})


def test_text_classification(hub, text_classifier):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_classifier)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(text_classifier)
    inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in TEXTS]
    compare(hub, text_classifier, {"text": TEXTS}, labelled(model, inputs))


def test_image_classification(hub, image_classifier):
    model = transformers.AutoModelForImageClassification.from_pretrained(image_classifier)
    compare(hub, image_classifier, as_json(PICTURES), labelled(model, prepared(image_classifier)))


@torch.no_grad()
def test_timm(hub, original, timm_model):
    model = timm.create_model(
        f"{'hf-hub' if '/' in timm_model else 'local-dir'}:{original(timm_model)}", pretrained=True
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(load_image(Image.open(io.BytesIO(content)))) for content in PICTURES])
    scores = model.eval()(pixels).softmax(1).numpy()
    name_of = "abc".__getitem__ if scores.shape[1] == 3 else timm.data.ImageNetInfo().index_to_description
    expected = {"label": [*map(name_of, scores.argmax(1))], "score": scores.max(1), "scores": scores}
    compare(hub, timm_model, as_json(PICTURES), expected)


def test_image_embeddings(hub, image_embeddings):
    model = transformers.AutoModel.from_pretrained(image_embeddings)
    with torch.no_grad():
        expected = torch.cat([model(**one).pooler_output for one in prepared(image_embeddings)]).numpy()
    compare(hub, image_embeddings, as_json(PICTURES), {"embedding": expected})


@pytest.mark.parametrize("prompt", [{}, {"prompt_name": "query"}], ids=str)
def test_chains_of_modules(hub, original, prompted, prompt):
    model = (SparseEncoder if prompted == "sparse" else SentenceTransformer)(original(prompted))
    expected = model.encode(TEXTS, batch_size=1, convert_to_tensor=True, **prompt).to_dense().numpy()
    compare(hub, prompted, {"text": TEXTS}, {"embedding": expected}, **prompt)


@torch.no_grad()
def test_texts_and_images_in_one_space(hub, original, dual_encoder):
    model = transformers.AutoModel.from_pretrained(source := original(dual_encoder))
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(source), truncation=True, return_tensors="pt")
    given = [text for text in TEXTS if dual_encoder != "siglip" or "</s>" not in text]
    tokens = [tokenize(text, padding=dual_encoder == "siglip" and "max_length")["input_ids"] for text in given]
    texts = torch.cat([model.get_text_features(ids).pooler_output for ids in tokens])
    compare(hub, dual_encoder, {"text": given}, {"embedding": texts.numpy()})
    pictures = torch.cat([model.get_image_features(**one).pooler_output for one in prepared(source)])
    compare(hub, dual_encoder, as_json(PICTURES), {"embedding": pictures.numpy()})
    assert_error(hub.predict(dual_encoder, {"text": "a cat", **as_json(PICTURES[:1])}), 400, "either")
    assert hub.get(f"/traces/{hub.predict(dual_encoder, {'text': 'a'}, trace=True).json()['trace_id']}").is_success


def test_entities(hub, original, tagger):
    tag = transformers.pipeline("ner", original(tagger), aggregation_strategy="simple", stride=128)
    texts = [*TEXTS, "Marie Curie left Warsaw for 🙂 Paris.", f"{TEXTS[-1]} Ada Lovelace lived in London."]
    expected = [
        [
            {"label": one["entity_group"], "score": one["score"], "text": text[one["start"] : one["end"]]}
            | {end: int(one[end]) for end in ("start", "end")}
            for one in tag(text)
        ]
        for text in texts
    ]
    assert expected[-1][-1]["start"] > len(TEXTS[-1])
    compare(hub, tagger, {"text": texts}, {"entities": expected})


@torch.no_grad()
def test_answers(hub, original, reader):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original(reader))
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(original(reader))
    question, contexts = "Who won?", [*TEXTS, f"{TEXTS[-1]} Ada Lovelace won the race."]

    def spans(context):
        cut = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}
        for window in tokenizer([question], [context], **cut).encodings:
            given = {"input_ids": window.ids, "token_type_ids": window.type_ids}
            given = {name: torch.tensor([given[name]]) for name in given if name in tokenizer.model_input_names}
            tokens = [0, *(at for at, part in enumerate(window.sequence_ids) if part == 1)]
            starts, ends = (logits[0, tokens] for logits in model(**given).to_tuple())
            (start_logits, end_logits), chances = (starts.tolist(), ends.tolist()), (starts.softmax(0), ends.softmax(0))
            for first in range(1, len(tokens)):
                for last in range(first, min(first + 15, len(tokens))):
                    span = window.offsets[tokens[first]][0], window.offsets[tokens[last]][1]
                    yield start_logits[first] + end_logits[last], float(chances[0][first] * chances[1][last]), *span

    best = [max(spans(context), key=itemgetter(0), default=(0, 0.0, 0, 0)) for context in contexts]
    expected = dict(zip(("score", "start", "end"), [*zip(*best, strict=True)][1:], strict=True))
    expected["answer"] = [context[start:end] for context, (_, _, start, end) in zip(contexts, best, strict=True)]
    compare(hub, reader, {"context": contexts}, expected, question=question)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["weather", "the stock market", "cats"], {}),
        (["rain", "cats"], {"multi_label": True, "template": "It is about {}!"}),
        (["rain"], {}),
    ],
)
def test_zero_shot(hub, original, nli, labels, options):
    classify = transformers.pipeline("zero-shot-classification", original(nli))
    theirs = {key.replace("template", "hypothesis_template"): value for key, value in options.items()}
    found = classify(TEXTS[1:], labels, **theirs)  # it refuses an empty text
    scores = np.array([[one["scores"][one["labels"].index(label)] for label in labels] for one in found])
    expected = {"label": [one["labels"][0] for one in found], "score": scores.max(1), "scores": scores}
    compare(hub, nli, {"text": TEXTS[1:]}, expected, labels=labels, **options)


def test_instances_do_not_pool_their_labels(hub, nli):
    name, rows = nli.rpartition("/")[2], [{"text": text, "labels": ["rain", "cats"]} for text in TEXTS[1:3]]
    expected = hub.outputs(name, {"text": TEXTS[1:3], "labels": ["rain", "cats"]})
    answer = hub.post(f"/models/{name}/predict", json={"instances": rows}).json()["outputs"]
    np.testing.assert_allclose(answer["scores"], expected["scores"], atol=1e-5)
    rows[1]["labels"] = ["dogs"]
    assert_error(hub.post(f"/models/{name}/predict", json={"instances": rows}), 400, "must have the same")
    table = {"content": "text,labels\nA cat.,cats\nRain.,rain\n", "headers": {"content-type": "text/csv"}}
    assert_error(hub.post(f"/models/{name}/predict", **table), 400, '"labels"')


def test_an_nli_model_classifies_a_pair_too(hub, original, nli):
    tokenizer = transformers.AutoTokenizer.from_pretrained(original(nli))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(original(nli))
    inputs = [tokenizer([text], ["It rained."], truncation=True, return_tensors="pt") for text in TEXTS]
    compare(hub, nli, {"text": TEXTS}, labelled(model, inputs), text_pair="It rained.")
    assert_error(hub.predict(nli.rpartition("/")[2], "A cat."), 400, '"labels"')


@torch.no_grad()
def test_detection(hub, original, detector):
    model = transformers.AutoModelForObjectDetection.from_pretrained(source := original(detector))
    processor, contents, expected = (
        transformers.AutoImageProcessor.from_pretrained(source, backend="pil"),
        PICTURES[:4],
        [],
    )
    for content in contents:
        image = load_image(Image.open(io.BytesIO(content)))
        outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.02, [image.size[::-1]])
        rows = zip(
            found["labels"].tolist(), found["scores"].tolist(), found["boxes"].numpy() / max(image.size), strict=True
        )
        expected.append([{"label": model.config.id2label[at], "score": score, "box": box} for at, score, box in rows])
    assert any(expected)
    got = hub.outputs(detector.rpartition("/")[2], as_json(contents) | {"threshold": 0.02})["objects"]
    sides = [max(Image.open(io.BytesIO(content)).size) for content in contents]
    assert_same(
        [[one | {"box": np.divide(one["box"], side)} for one in row] for row, side in zip(got, sides, strict=True)],
        expected,
    )


@pytest.mark.parametrize("name", DETECTORS)
def test_each_detector_reads_its_graph_as_transformers_does(tmp_path, name):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": f"{name}ImageProcessor"}))
    (tmp_path / "config.json").write_text(json.dumps({"num_labels": 40}))
    processor, random = (
        transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil"),
        np.random.default_rng(0),
    )
    logits = random.normal(0, 3, (1, 30, 40 + (name in ("Detr", "Yolos"))))
    outputs = {"logits": logits, "pred_boxes": random.random((1, 30, 4))}
    tensors = SimpleNamespace(**{key: torch.tensor(value) for key, value in outputs.items()})
    (found,) = processor.post_process_object_detection(tensors, 0.4, [(50, 70)])
    forward = MethodSpec("forward", (), tuple(TensorSpec(key, "float32", None) for key in outputs))
    (got,) = BoxFinder(TaskConfig(tmp_path, TaskSettings()), forward)([outputs], ((70, 50), 0.4), {})["objects"]
    rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
    assert_same(got, [{"label": f"LABEL_{at}", "score": score, "box": box} for at, score, box in rows])


def test_speech(hub, original, listener):
    transcribe = transformers.pipeline("automatic-speech-recognition", original(listener))
    sounds = [recording(seconds) for seconds in (0.025, 1, 3.21)] + [np.zeros((9000, 1), "<i2"), recording(33.3)]
    windows = {"chunk_length_s": 30, "stride_length_s": 5}
    expected = [transcribe(one.ravel().astype(np.float32) / 2**15, **windows)["text"] for one in sounds] + ["", ""]
    contents = [*map(as_wav, [*sounds, recording(0), recording(0.02)])]
    compare(hub, listener, as_json(contents, "audio"), {"text": expected})


def test_the_server_needs_no_torch(hub):
    assert not [one.path for one in psutil.Process(hub.process.pid).memory_maps() if "torch" in one.path]


@pytest.mark.parametrize("name", PROCESSORS | DETECTORS)
@pytest.mark.parametrize("given", [{}, {"size": 199}, {"size": 400, "do_normalize": False}], ids=str)
def test_each_processor_gives_transformers_own_pixels(tmp_path, name, given):
    if given and name in ("Siglip", "RTDetr"):  # a bare number would not bring every image to one size
        given = given | {"size": {"height": given["size"], "width": 100}}
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{name}ImageProcessor", **given})
    )
    forward = MethodSpec("forward", (TensorSpec("x", "float32", None),), ())
    ours, theirs = ImageProcessor(TaskConfig(tmp_path, TaskSettings()), forward), prepared(tmp_path)
    for content, expected in zip(PICTURES, theirs, strict=True):
        np.testing.assert_array_equal(ours({"image": [content]}, {}).runs[0]["x"], expected["pixel_values"])
