"""Models whose answers show which edition of each file they loaded, and ways to wait for those answers."""

import json
import time

import numpy as np

from support import models, tasks
from support.files import publish
from support.server import eventually

POLL = 0.05
QUICK = ("--poll-interval", POLL)
HANDLER = """\
from pathlib import Path

import numpy as np
from shift import SHIFT


def load(folder):
    global at_load
    at_load = int((Path(folder) / "offset.txt").read_text())


def before(x: list[float]):
    return {"x": np.float32(x) + SHIFT}


def after(y):
    now = int(Path(__file__).with_name("offset.txt").read_text())
    return {"y": y, "offset_at_load": at_load, "offset_now": now, "edition": EDITION}
"""


def graph(factor):
    return models.build("(float[N] x) => (float[N] y) { y = Mul(x, k) }", k=np.float32(factor))


def bare(factor, x=(1, 2)):
    return {"y": models.direct(graph(factor), {"x": np.float32(x)})["y"].tolist()}


class Handled:
    """A graph with a handler, a module and a data file. Each has editions, and the answer shows all four.

    The request also fits the bare graph, and either function alone.
    """

    names = ("model.onnx", "handler.py", "shift.py", "offset.txt")
    inputs = {"x": [1, 2]}  # noqa: RUF012

    @staticmethod
    def files(editions):
        return {
            "model.onnx": graph(editions["model.onnx"]).SerializeToString(),
            "handler.py": HANDLER.replace("EDITION", str(editions["handler.py"])).encode(),
            "shift.py": f"SHIFT = {editions['shift.py'] * 100}\n".encode(),
            "offset.txt": str(editions["offset.txt"]).encode(),
        }

    @staticmethod
    def answer(editions):
        offsets = dict.fromkeys(("offset_at_load", "offset_now"), editions["offset.txt"])
        shifted = np.add([1, 2], editions["shift.py"] * 100)
        return bare(editions["model.onnx"], shifted) | offsets | {"edition": editions["handler.py"]}


class Text:
    """An embedding model whose every edition answers otherwise than it would with a file missing."""

    names = (
        "model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "modules.json",
        "1_Pooling/config.json",
    )
    inputs = {"text": ["the cat sat . stocks fell , a rain ."]}  # noqa: RUF012

    @staticmethod
    def _choices(editions):
        masked, normalised, by_max = (editions[name] % 2 for name in ("model.onnx", *Text.names[-2:]))
        return tasks.text_graph(masked=masked), 4 + editions["tokenizer_config.json"] % 6, normalised, by_max

    @staticmethod
    def files(editions):
        encoder, max_tokens, normalised, by_max = Text._choices(editions)
        config = {"architectures": ["BertModel"], "model_type": "bert"}
        described = {
            "config.json": config | {"max_position_embeddings": 512 + editions["config.json"]},
            "tokenizer_config.json": {"model_max_length": max_tokens},
            "modules.json": tasks.modules("Transformer", "Pooling", *["Normalize"] * normalised),
            "1_Pooling/config.json": {
                "pooling_mode_cls_token": not by_max,
                "pooling_mode_max_tokens": bool(by_max),
                "pooling_mode_mean_tokens": False,
            },
        }
        return {name: json.dumps(content).encode() for name, content in described.items()} | {
            "model.onnx": encoder.SerializeToString(),
            "tokenizer.json": tasks.tokenizer().to_str(pretty=bool(editions["tokenizer.json"] % 2)).encode(),
        }

    @staticmethod
    def answer(editions):
        encoder, max_tokens, normalised, by_max = Text._choices(editions)
        (tokenizer := tasks.tokenizer()).enable_truncation(max_tokens)
        (vectors,) = models.direct(encoder, tokens(tokenizer, *Text.inputs["text"]))["last_hidden_state"]
        pooled = vectors.max(0) if by_max else vectors[0]
        return {"embedding": [pooled / np.linalg.norm(pooled) if normalised else pooled]}


def tokens(tokenizer, text):
    one = tokenizer.encode(text)
    rows = {"input_ids": one.ids, "attention_mask": one.attention_mask, "token_type_ids": one.type_ids}
    return {name: np.array([row]) for name, row in rows.items()}


def edition(kind, number):
    return dict.fromkeys(kind.names, number)


def without(files, name):
    return {other: content for other, content in files.items() if other != name}


def same(got, expected):
    return got.keys() == expected.keys() and all(np.allclose(got[key], expected[key], atol=1e-5) for key in got)


def rows(server, model):
    return {row["version"]: row for row in server.get("/models").json()["models"] if row["name"] == model}


def error_of(server, model, version="1"):
    return rows(server, model).get(version, {}).get("error") or ""


def wait_for_answer(server, model, inputs, expected, version="1"):
    deadline = time.monotonic() + 30
    while True:
        reply = server.predict(model, inputs).json()
        if reply.get("version") == version and same(reply["outputs"], expected):
            return
        assert time.monotonic() < deadline, (reply, expected, rows(server, model))
        time.sleep(0.02)


def serve(server, place, kind):
    """Publishes the first edition as version 1 of a model, and waits until it answers."""
    publish(place / "1", kind.files(edition(kind, 1)))
    wait_for_answer(server, place.name, kind.inputs, kind.answer(edition(kind, 1)))
    return place


def keeps_answering(server, model, kind, until):
    """The first edition gives every answer, up to the moment when `until` is true and just after it."""
    expected = kind.answer(edition(kind, 1))

    def check():
        done, reply = until(), server.predict(model, kind.inputs).json()
        assert (reply.get("version"), same(reply.get("outputs", {}), expected)) == ("1", True), reply
        return done

    eventually(check)
