"""Text and image tasks on tiny models. tests/runtime/tasks compares real ones with their reference libraries."""

import base64
import io
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from modelpool.runtime import LoadError, Tracer, load
from modelpool.service import Client
from support import tasks
from support.models import direct
from support.samples import TEXTS, images, photo, saved
from support.server import assert_error, eventually, npy, run_cli, serving

LONG, JPEG = TEXTS[-1], images()["jpeg"]
EMBEDDINGS = [tasks.embedding(text) for text in TEXTS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("tasks")
    tasks.embedder(home / "embed")
    tasks.embedder(home / "unscaled", {"modules.json": tasks.modules("Transformer", "Pooling")})
    tasks.embedder(home / "leaky", masked=False)
    tasks.embedder(home / "dense", {"modules.json": tasks.modules("Transformer", "Pooling", "Dense")})
    tasks.embedder(home / "vocab", {"tokenizer.json": None, "vocab.txt": "\ufeff" + "\r\n".join(tasks.WORDS)})
    tasks.embedder(home / "nested", place="onnx/model.onnx")
    tasks.embedder(
        home / "set", {"model.toml": 'pooling = "CLS"\nnormalize = false\nprompt = "rain "\ntruncate = false'}
    )
    tasks.embedder(home / "cased", {"tokenizer_config.json": {"do_lower_case": False}})
    tasks.embedder(home / "bare", {"sentence_bert_config.json": {"processing_kwargs": {"add_special_tokens": False}}})
    tasks.classifier(home / "mood")
    tasks.classifier(
        home / "rank", ["LABEL_0"], sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
    )
    tasks.image_classifier(home / "see")
    tasks.tagger(home / "tag")
    tasks.detector(home / "find")
    tasks.image_classifier(home / "donut", image_processor_type="DonutImageProcessor")
    return home


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--batching", "on", "--max-queue", "40") as server:
        yield server


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-5)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def seen(content):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB").resize((16, 16), Image.BILINEAR)
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
    return softmax(direct(tasks.image_graph(), {"pixel_values": pixels})["logits"][0])


def b64(content):
    return base64.b64encode(content).decode()


@pytest.mark.parametrize("model", ["embed", "vocab", "nested"])
def test_texts_are_embedded_and_the_reply_says_which_were_cut(server, model):
    reply = server.predict(model, {"text": TEXTS})
    close(reply.json()["outputs"]["embedding"], EMBEDDINGS)
    cut = [at for at, text in enumerate(TEXTS) if len(tasks.tokenizer().encode(text)) > tasks.MAX_TOKENS]
    assert (reply.json()["truncated"], reply.headers["x-truncated"]) == (cut, str(len(cut)))
    assert "truncated" not in server.predict(model, "A cat sat.").json()
    assert_error(server.predict(model, ["a", LONG], truncate=False), 400, "row 1", "over the model's 24")


def test_the_task_is_the_default_and_the_graphs_own_names_reach_the_graph(server):
    meta = server.meta("embed")
    assert (meta["task"], meta["inputs"][0]["name"], list(meta["methods"])) == (
        "embeddings",
        "text",
        ["forward", "embed"],
    )
    assert meta["decided"]["pooling"] == {"value": "mean", "source": "1_Pooling/config.json"}
    assert meta["decided"]["max_tokens"] == {"value": 24, "source": "tokenizer_config.json"}
    assert server.meta("nested")["inputs"][0]["name"] == "text"
    tokens = {name: [[1, 1]] for name in ("input_ids", "attention_mask", "token_type_ids")}
    assert list(server.outputs("embed", tokens)) == ["last_hidden_state"]
    assert_error(server.predict("embed", {"text": ["a"], "txet": ["b"]}), 400, 'did you mean "text"')
    for model, output in {"embed": "embedding", "rank": "score", "see": "label"}.items():
        assert (
            output in server.post("/predict", content=server.get(f"/models/{model}/example").content).json()["outputs"]
        )


@pytest.mark.parametrize("model", ["embed", "leaky"])
def test_texts_share_runs_only_where_padding_changes_nothing(server, model):
    texts = [" ".join(["cat", "rain", "fell"][at % 3] for at in range(count)) for count in range(30)]
    for text, got in zip(texts, server.at_once(model, [[text] for text in texts]), strict=True):
        close(got["embedding"], [tasks.embedding(text, masked=model == "embed")])
    pool = server.meta(model)["pool"]
    assert (pool["largest_batch"] > 1, "changed" in pool["padding_reason"]) == (model == "embed", model == "leaky")


def test_a_large_request_is_not_refused_and_lets_small_ones_by(server):
    with ThreadPoolExecutor() as threads:
        before = server.meta("embed")["pool"]["runs"]
        large = threads.submit(server.outputs, "embed", TEXTS * 300)
        eventually(lambda: server.meta("embed")["pool"]["runs"] > before)
        close(server.outputs("embed", TEXTS[2])["embedding"], EMBEDDINGS[2:3])
        assert not large.done()
        close(large.result()["embedding"], EMBEDDINGS * 300)
    assert server.outputs("embed", {"text": []}) == {"embedding": []}


def test_pairs_are_cut_as_the_tokeniser_cuts_them(server):
    pairs = [
        ("cat " * first, "rain " * second) for first in (0, 3, 10, 11, 12, 30) for second in (1, 10, 11, 12, 30, 31)
    ]
    pairs += [("cat " * 900, "rain " * 899), ("cat " * 899, "rain " * 900), ("a", " " * 9000 + "rain " * 900)]
    query, text = zip(*pairs, strict=True)
    close(
        server.outputs("rank", {"query": query, "text": text})["score"],
        [tasks.run_text(tasks.text_graph(1), *pair)[0] for pair in pairs],
    )
    assert_error(server.predict("rank", {"query": ["a", "b"], "text": ["a"] * 3}), 400, "same number of rows")


def test_a_text_is_classified(server):
    scores = softmax(tasks.run_text(tasks.text_graph(3), "A cat sat."))
    (row,) = server.post("/v1/models/mood:predict", json={"instances": ["A cat sat."]}).json()["predictions"]
    assert row == {
        "label": tasks.LABELS[scores.argmax()],
        "score": pytest.approx(scores.max()),
        "scores": pytest.approx(scores),
    }
    (ranked,) = server.post("/models/mood", json={"inputs": "A cat sat.", "parameters": {"top_k": 2}}).json()
    assert [one["label"] for one in ranked] == [tasks.LABELS[at] for at in np.argsort(-scores)[:2]]


def test_a_settings_file_overrides_the_models_own(server):
    close(server.outputs("set", "cat")["embedding"][0], tasks.run_text(tasks.text_graph(), "rain cat")[0])
    assert server.meta("set")["decided"]["pooling"] == {"value": "cls", "source": "the settings file"}
    close(server.outputs("cased", "CAT cat")["embedding"], [tasks.embedding("[UNK] cat")])
    assert_error(server.predict("set", LONG), 400, "truncate is false")


@pytest.mark.parametrize(
    ("model", "cause"),
    [("dense", "lacks the module Dense"), ("donut", "DonutImageProcessor"), ("bare", "processing_kwargs")],
)
def test_what_is_not_implemented_is_refused_by_name(server, model, cause):
    assert (server.meta(model)["task"], cause in server.meta(model)["task_refusal"]) == (None, True)
    assert_error(server.predict(model, "a cat"), 400, cause)
    assert server.post("/predict", content=server.get(f"/models/{model}/example").content).is_success


@pytest.mark.parametrize("kind", images())
def test_an_image_as_people_have_it(server, kind):
    close(
        server.post("/models/see/predict", content=images()[kind]).json()["outputs"]["scores"], [seen(images()[kind])]
    )


def test_sixteen_bits_are_scaled_and_not_clipped(server):
    grey = photo().convert("L")
    deep = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG")
    close(server.outputs("see", b64(deep))["scores"], [seen(saved(grey, "PNG"))])


def test_every_way_to_send_an_image(server, tmp_path):
    expected = [seen(JPEG)]
    for spelt in (
        b64(JPEG),
        f"data:image/jpeg;base64,{b64(JPEG)}",
        {"b64": b64(JPEG)},
        base64.encodebytes(JPEG).decode(),
    ):
        close(server.outputs("see", {"image": [spelt]})["scores"], expected)
    close(
        [
            server.post("/v1/models/see:predict", json={"instances": [{"b64": b64(JPEG)}]}).json()["predictions"][0][
                "scores"
            ]
        ],
        expected,
    )
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": len(JPEG) + 4}}
    head = json.dumps({"inputs": [tensor], "outputs": [{"name": "scores"}]}).encode()
    body, length = head + len(JPEG).to_bytes(4, "little") + JPEG, {"inference-header-content-length": str(len(head))}
    close([server.post("/v2/models/see/infer", content=body, headers=length).json()["outputs"][0]["data"]], expected)
    (path := tmp_path / "my cat.JPG").write_bytes(JPEG)
    with Client(server.url) as client:
        close(client.predict("see", path)["scores"], expected)
        close(client.predict("see", {"image": [path, JPEG]})["scores"], expected * 2)
    close(json.loads(run_cli("predict", "see", path, "--url", server.url).stdout)["outputs"]["scores"], expected)


def test_every_way_to_send_a_text(server, tmp_path):
    texts, expected = [TEXTS[2], LONG], [EMBEDDINGS[2], EMBEDDINGS[-1]]
    with Client(server.url) as client:
        close((answer := client.predict("embed", texts))["embedding"], expected)
    assert answer.truncated == 1
    reply = server.post(
        "/models/embed/predict", content=npy(np.array(texts)), headers={"content-type": "application/x-npy"}
    )
    close(reply.json()["outputs"]["embedding"], expected)
    reply = server.post(
        "/v2/models/embed/infer", json={"inputs": [{"name": "text", "datatype": "BYTES", "shape": [2], "data": texts}]}
    )
    close(reply.json()["outputs"][0]["data"], np.ravel(expected))
    close(
        [
            one["embedding"]
            for one in server.post("/v1/embeddings", json={"model": "embed", "input": texts}).json()["data"]
        ],
        expected,
    )
    close(server.post("/embed", json={"model": "embed", "inputs": texts}).json(), expected)
    (path := tmp_path / "texts.txt").write_text("\ufeff" + "\r\n".join(texts) + "\r\n", newline="")
    close(json.loads(run_cli("predict", "embed", path, "--url", server.url).stdout)["outputs"]["embedding"], expected)


@pytest.mark.parametrize("dimensions", [None, 3])
@pytest.mark.parametrize("model", ["unscaled", "embed"])
def test_openais_and_teis_vectors_have_unit_length(server, model, dimensions):
    mean = tasks.run_text(tasks.text_graph(), "a cat").mean(0)
    unit, body = mean[:dimensions] / np.linalg.norm(mean[:dimensions]), {"model": model, "dimensions": dimensions}
    close(server.post("/v1/embeddings", json=body | {"input": "a cat"}).json()["data"][0]["embedding"], unit)
    (packed,) = server.post("/v1/embeddings", json=body | {"input": "a cat", "encoding_format": "base64"}).json()[
        "data"
    ]
    close(np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), unit)
    close(server.post("/embed", json=body | {"inputs": "a cat"}).json(), [unit])
    close(server.outputs("unscaled", "a cat")["embedding"], [mean])


def test_text_embeddings_inference(server):
    raw = server.post("/embed", json={"model": "embed", "inputs": "cat", "normalize": False}).json()
    close(raw, [tasks.run_text(tasks.text_graph(), "cat").mean(0)])
    left = server.post(
        "/embed", json={"model": "embed", "inputs": "cat " * 9 + "rain " * 22, "truncation_direction": "Left"}
    )
    close(left.json(), [tasks.embedding("rain " * 22)])
    logits = np.array([tasks.run_text(tasks.text_graph(1), "cat", text)[0] for text in TEXTS[2:5]])
    for raw_scores, expected in ((True, logits), (False, 1 / (1 + np.exp(-logits)))):
        ranked = server.post("/rerank", json={"query": "cat", "texts": TEXTS[2:5], "raw_scores": raw_scores}).json()
        assert [one["index"] for one in ranked] == list(np.argsort(-logits))
        close([one["score"] for one in ranked], np.sort(expected)[::-1])
    refused = server.post("/rerank", json={"query": "cat", "texts": [LONG], "truncate": False})
    assert (refused.status_code, refused.json()["error_type"]) == (422, "validation")


@pytest.mark.parametrize(
    ("model", "body", "status", "cause"),
    [
        ("see", JPEG[: len(JPEG) // 2], 400, "cut short"),
        ("see", saved(Image.new("1", (9000, 9000)), "PNG"), 413, "9000 x 9000"),
        ("see", saved(Image.new("1", (20000, 20000)), "PNG"), 413, "pixels"),
        ("see", {"inputs": b64(saved(photo(), "GIF"))}, 400, "JPEG, PNG or WebP"),
        ("see", {"inputs": "https://example.com/cat.jpg"}, 400, "never fetches"),
        ("see", {"inputs": "a cat!"}, 400, "base64"),
        ("embed", JPEG, 400, "got an image"),
        ("embed", {"inputs": "x" * 2_000_000}, 413, "1000000"),
        ("embed", {"inputs": ["a"] * 20_000}, 413, "16384"),
        ("embed", {"inputs": "\ud800"}, 400, "surrogate"),
        ("embed", {"inputs": {"text": [[101, 2003]]}}, 400, "shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(server, model, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    assert_error(server.post(f"/models/{model}/predict", content=content), status, cause)


@pytest.mark.parametrize(
    ("model", "inputs", "stage"), [("embed", TEXTS, "tokenise"), ("see", b64(JPEG), "decode image")]
)
def test_a_trace_shows_the_steps(server, model, inputs, stage):
    trace = server.get(f"/traces/{server.predict(model, inputs, trace=True).json()['trace_id']}").json()
    stages = {one["name"]: one for one in trace["stages"]}
    assert stages[stage]["end_us"] <= stages["run"]["start_us"] <= trace["operators"][0]["start_us"]
    assert trace["operators"][-1]["end_us"] <= stages["run"]["end_us"] + 1
    assert server.get(f"/models/{model}/plan?method={trace['method']}").json()["operators"]


def test_the_library_runs_the_same_methods(folder):
    with load(folder / "nested") as program, program.predictor() as predictor:
        close(predictor.run({"text": TEXTS}, tracer=(tracer := Tracer()))["embedding"], EMBEDDINGS)
        assert [stage.name for stage in tracer.traces[0].stages] == ["decode", "tokenise", "run", "pool"]
    with load(folder / "see/model.onnx") as program:
        close(program.predictor().run({"image": [JPEG]})["scores"], [seen(JPEG)])
        assert program.method().name == "classify"


def test_a_folder_is_named_for_itself_and_follows_its_files(tmp_path):
    with serving(folder := tasks.embedder(tmp_path / "mini"), "--poll-interval", "0.05") as server:
        assert server.predict("mini", "cat").json()["model"] == "mini"
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
        eventually(lambda: server.meta("mini")["decided"]["pooling"]["value"] == "max")


def test_without_the_extra_an_export_says_how_to_install_it(tmp_path):
    (tasks.embedder(tmp_path) / "model.onnx").rename(tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match=r"pip install '\.\[export\]'"):
        load(tmp_path, cache_dir=tmp_path / "cache")


def test_tuning_on_texts_reports_the_cosine(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS[2:] * 8))
    arguments = "--example", tmp_path / "texts.txt", "--tolerance", "0.05", "--seconds", "0.01", "--cpus", "1"
    done = run_cli("tune", folder := tasks.embedder(tmp_path / "mini"), *arguments)
    assert "cosine 0.99" in next(line for line in done.stdout.splitlines() if "int8" in line), done.stderr
    assert "tuned" in tomllib.loads((folder / "model.toml").read_text())


def test_rows_that_fail_in_one_batch_leave_its_other_callers_their_answers(server):
    def ask(number):
        body = {"model": "embed", "input": ["a cat"] * 8, **({"dimensions": 99} if number % 2 else {})}
        return server.post("/v1/embeddings", json=body, timeout=20).status_code

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(40))) == [200, 400] * 20
    assert "KeyError" not in server.log


def test_the_end_of_a_long_text_is_tagged(server):
    text = "the cat sat . rain fell , a cat " * 400
    (entities,), short = server.outputs("tag", text)["entities"], server.outputs("tag", [text[-32:], ""])["entities"]
    assert [one["text"] for one in entities[-2:]] == [one["text"] for one in short[0][-2:]] != short[1] == []
    assert text[entities[-1]["start"] : entities[-1]["end"]] == entities[-1]["text"]
    assert entities[-1]["start"] > len(text) - 32
    assert server.get(f"/traces/{server.predict('tag', text, trace=True).json()['trace_id']}").json()["operators"]
    assert server.outputs("tag", {"text": []}) == {"entities": []}


def test_a_box_is_in_the_pixels_of_the_upright_image(server):
    def objects(query=""):
        headers = {"content-type": "image/jpeg"}
        return server.post(f"/models/find/predict{query}", content=images()["rotated"], headers=headers)

    assert objects().json()["outputs"]["objects"][0][0]["box"] == [120, 160, 240, 320]
    assert objects("?threshold=0.999").json()["outputs"] == {"objects": [[]]}
    assert_error(objects("?threshold=50"), 400, "from 0 to 1")
    assert_error(objects("?treshold=0.5"), 400, '"threshold"')


def test_a_handler_keeps_the_routes_that_it_still_fits(tmp_path):
    handlers = {
        "fits": "def before(text: list[str]):\n    return {'text': ['rain ' + one for one in text]}\n"
        "def after(embedding):\n    return {'embedding': embedding[:, ::-1]}",
        "other": "def after(embedding):\n    return {'size': embedding.sum(1)}",
    }
    for name, code in handlers.items():
        tasks.embedder(tmp_path / name, {"handler.py": code})
    with serving(tmp_path, "--trust-models") as server:
        reply = server.post("/v1/embeddings", json={"input": "a cat", "dimensions": 3}).json()
        expected = tasks.embedding("rain a cat")[::-1][:3]
        close(reply["data"][0]["embedding"], expected / np.linalg.norm(expected))
        assert reply["usage"]["total_tokens"] == 5
        assert "its handler" in server.post("/v1/embeddings", json={"input": "a", "model": "other"}).text
        assert_error(
            server.predict("fits", {name: [[1]] for name in ("input_ids", "attention_mask", "token_type_ids")}), 400
        )
