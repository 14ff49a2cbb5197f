"""A request gets the same reply whichever way it goes: straight from the connection, in a batch, or through ASGI."""

import json
import random
import re
import signal
from contextlib import ExitStack

import numpy as np
import pytest

from support import models
from support.server import serving
from support.wire import connected, request

KEY = {"Authorization": "Bearer secret"}
# For each model: its inputs' names, their type, and the shape of a row.
MODELS = {
    "forest": (["X"], "FP32", [64]),
    "records": (["x"], "FP32", [2]),
    "two_inputs": (["a", "b"], "FP32", [2]),
    "lookup": (["index"], "INT64", []),
    "int8": (["x"], "INT8", [3]),
    "float16": (["x"], "FP16", [1]),
    "ratio": (["x"], "FP32", [3]),
    "mixer": (["x"], "FP32", [3]),
    "columns": (["a", "b"], "FP32", []),
    "handled": (["x"], "FP32", [3]),
    "python": (["a", "b"], "INT64", []),
    "chain": (["x"], "FP32", [3]),
    "tried": (["x"], "FP32", [3]),
}
FILES = {
    "handled/handler.py": """
import numpy as np

def before(x: np.ndarray) -> dict:
    if x.sum() % 7 == 0:
        raise ValueError("a multiple of seven")
    return {"x": x - x.max()}

def after(y: np.ndarray) -> dict:
    return {"y": y, "first": y[:1, 0]} if y.size > 6 else {"y": y}
""",
    "python/handler.py": """
def predict(a: list[int], b: list[int] = ()) -> dict:
    return {"y": [sum(b) + number for number in a]}
""",
    "chain/pipeline.toml": """
[[step]]
model = "ratio"
outputs = { y = "z" }

[[step]]
model = "tried"
version = 2
""",
    "tried/model.toml": 'version = 1\ntrial = { version = 2, mode = "canary", share = 0.5 }',
}
ODD_NUMBERS = [
    "-1",
    "-0",
    "-0.0",
    "9007199254740993",
    "2e0",
    '"2"',
    '{"a": 1}',
    "0",
    "300",
    "1.5",
    "1e39",
    "1e999",
    "99999999999999999999",
    "",
    "01",
    "-",
    "null",
    "NaN",
    "true",
    "[1]",
]
HEADERS = [
    {},
    {},
    {"Accept": "application/x-npz"},
    {"Accept-Encoding": "deflate"},
    {"Accept-Encoding": "gzip"},
    {"Origin": "https://app.example.com"},
    {"Origin": "https://other.example"},
    {"Authorization": "Bearer wrong"},
]


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    """Each model's arithmetic is exact, so that a batch changes no digit."""
    folder = tmp_path_factory.mktemp("ways")
    records = "(float[N, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 7]>(x) }"
    ratio = "(float[N, 3] x) => (float[N, 3] y) { d = Sub(x, k) y = Div(j, d) }"
    models.save(models.build(records), folder / "records.onnx")
    models.save(models.build(ratio, k=np.float32(5), j=np.float32([-1, 0, 1])), folder / "ratio.onnx")
    columns = "(float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }"
    models.save(models.build(columns), folder / "columns.onnx")
    scaled = "(float[N, 3] x) => (float[N, 3] y) { y = Mul(x, k) }"
    for place, factor in {"handled": 2, "tried/1": 4, "tried/2": 8}.items():
        models.save(models.build(scaled, k=np.float32(factor)), folder / place / "model.onnx")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    files = [folder, *(zoo / f"{name}.onnx" for name in MODELS if not any(folder.glob(f"{name}*")))]
    flags = ("--batching", "on", "--api-key", "secret", "--allow-origin", "https://app.example.com", "--max-batch", 8)
    with serving(*files, *flags, "--trust-models", "--max-body", 20_000, headers=KEY) as server:
        assert {row["state"] for row in server.get("/models").json()["models"]} == {"ready"}, server.get("/models").text
        yield server


def zeros(shape):
    return [zeros(shape[1:]) for _ in range(shape[0])] if shape else "#"


def shuffled(choices, value):
    if isinstance(value, dict):
        return {name: shuffled(choices, value[name]) for name in choices.sample([*value], len(value))}
    return [shuffled(choices, item) for item in value] if isinstance(value, list) else value


def requests_of_a_kind(choices):
    """Each one's path, body and headers. They differ in their rows and their spelling, and a few are wrong."""
    names, datatype, row = MODELS[model := choices.choice([*MODELS])]
    options = choices.choice([{}] * 6 + [{"timeout": 5}, {"version": 2}, {"outputs": ["y"]}, {"nonsense": [1]}])
    v2_options = choices.choice([{}, {}, {"parameters": {"binary_data_output": True}}])
    form, headers, wrong = choices.randrange(9), KEY | choices.choice(HEADERS), choices.choice([0, 0, 0.3])

    def number(text):
        if choices.random() < wrong / text.count("#"):
            return choices.choice(ODD_NUMBERS)
        return str(choices.randint(1, 9)) + choices.choice(["", "", ".0"])

    for index in range(choices.randint(2, 10)):
        shape = [choices.choice([1, 1, 1, 2, 3]), *(row if choices.random() > wrong / 3 else [5])]
        given, data = names if choices.random() > wrong / 3 else names[:1], zeros(shape)
        flat = choices.choice([data, np.ravel(data).tolist()])
        tensors = [{"name": name, "shape": shape, "datatype": datatype, "data": flat} for name in given]
        records = [dict.fromkeys(given, one) for one in data]
        split = {"columns": given, "data": [[one] * len(given) for one in data], "index": [*range(len(data))]}
        path, body = [
            ("/predict", {"model": model, "inputs": dict.fromkeys(given, data), **options}),
            (f"/models/{model}/predict", {"inputs": data, **options}),
            (f"/models/{model}/predict", {"instances": records, **options}),
            (f"/v1/models/{model}:predict", {"instances": data}),
            (f"/v1/models/{model}:predict", {"instances": records}),
            (f"/invocations?model={model}", {"inputs": dict.fromkeys(given, data)}),
            (f"/invocations?model={model}", {"dataframe_split": split}),
            (f"/invocations?model={model}", {"dataframe_records": records}),
            (f"/v2/models/{model}/infer", {"inputs": tensors, "id": f"{index}%:[1]", **v2_options}),
        ][form]
        text = json.dumps(shuffled(choices, body), **choices.choice([{}, {"separators": (",", ":")}, {"indent": 1}]))
        text = re.sub('"#"', lambda found: number(found.string), text)
        if choices.random() < wrong / 2:
            twice = text.replace(f'"{given[0]}":', f'"{given[0]}": [1], "{given[0]}":', 1)
            text = choices.choice([twice, text[:-1], text + " " * 20_000, "\ufeff" + text])
        yield path, text.encode(), headers | {"X-Routing-Key": f"user {choices.randrange(9)}"}


@pytest.mark.parametrize("seed", range(20))
def test_every_way_gives_the_same_replies(server, seed):
    choices = random.Random(seed)
    asked = [one for _ in range(10) for one in requests_of_a_kind(choices)]
    choices.shuffle(asked)
    asked = [(path, body, headers | {"X-Request-Id": f"r{index}"}) for index, (path, body, headers) in enumerate(asked)]
    direct = [request(*one) for one in asked]

    def one_by_one(messages, pieces=1):
        with connected(server) as wire:
            for message in messages:
                cuts = sorted(choices.sample(range(len(message)), pieces - 1))
                for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                    wire.send(message[start:end])
                yield wire.whole_reply()

    expected = list(one_by_one(request(*one, chunked=True) for one in asked))
    assert list(one_by_one(direct)) == expected
    assert list(one_by_one(direct, pieces=4)) == expected
    with connected(server) as wire:
        wire.send(
            b"".join(
                choices.choice([message, request(*one, chunked=True)])
                for message, one in zip(direct, asked, strict=True)
            )
        )
        assert [wire.whole_reply() for _ in asked] == expected
    with ExitStack() as stack:
        wires = [stack.enter_context(connected(server)) for _ in asked]
        for _ in range(2):
            server.process.send_signal(signal.SIGSTOP)
            for wire, message in zip(wires, direct, strict=True):
                wire.send(message)
            server.process.send_signal(signal.SIGCONT)
            assert [wire.whole_reply() for wire in wires] == expected


def test_requests_that_go_as_one_are_each_counted(server):
    def totals():
        names = ("requests_total", "queue_duration_seconds_count", "batch_size_sum")
        return [server.metric(f"modelpool_{name}", model="two_inputs") for name in names]

    before, body = totals(), b'{"inputs": {"a": [[1, 2]], "b": [[3, 4]]}}'
    with ExitStack() as stack:
        wires = [stack.enter_context(connected(server)) for _ in range(20)]
        for _ in range(3):
            for wire in wires:
                wire.send(request("/models/two_inputs/predict", body, KEY))
            assert len({wire.whole_reply()[1]["x-request-id"] for wire in wires}) == 20
    assert totals() == [count + 60 for count in before]


def test_a_json_length_is_checked_for_each_request(server):
    body = b'{"inputs": [{"name": "index", "shape": [1], "datatype": "INT64", "data": [%d]}]}'
    headers = {"inference-header-content-length": str(len(body % 1))}
    replies = [server.post("/v2/models/lookup/infer", content=body % index, headers=headers) for index in (1, 2, 3, -1)]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 400]


def test_a_canary_gets_its_share_of_batches_and_counts_each_request(server):
    def answered():
        return server.get("/models/tried/release").json()["trial"]["answered"]

    before = answered()
    answers = [one["y"][0][0] for _ in range(40) for one in server.at_once("tried", [[[1, 1, 1]]] * 6)]
    assert ({*answers}, answered() - before) == ({4, 8}, answers.count(8))
    assert 40 < answers.count(8) < 200


def test_a_pipeline_takes_a_batch_as_one(server):
    server.at_once("chain", [[[1, 1, 1]]] * 8)
    replies = server.at_once("chain", [[[number, 1, 1]] for number in range(8)])
    assert [one.get("y", one) for one in replies] == [[[8 * number, 8, 8]] for number in range(8)]
    assert server.meta("chain")["pool"]["largest_batch"] > 1
