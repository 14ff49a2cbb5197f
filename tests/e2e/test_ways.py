"""A request gets the same reply whichever way it goes: straight from the connection, with its like, or through ASGI."""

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
}
ODD_NUMBERS = [
    "-1",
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
    files = [next(path for home in (folder, zoo) if (path := home / f"{name}.onnx").exists()) for name in MODELS]
    flags = ("--batching", "on", "--api-key", "secret", "--allow-origin", "https://app.example.com", "--max-batch", 8)
    with serving(*files, *flags, headers=KEY) as server:
        yield server


def zeros(shape):
    return [zeros(shape[1:]) for _ in range(shape[0])] if shape else "#"


def alike_requests(choices):
    """A path, headers, and bodies that differ only in their numbers, of which a few are wrong."""
    model, rows = choices.choice([*MODELS]), choices.choice([1, 1, 2, 3])
    names, datatype, row = MODELS[model]
    shape = [rows, *row] if choices.random() < 0.9 else [rows, 5]
    names, data = choices.sample(names, len(names)), zeros(shape)
    options = choices.choice([{}, {}, {}, {"timeout": 5}, {"version": 9}, {"outputs": ["y"]}, {"nonsense": [1]}])
    tensors = [{"name": name, "shape": shape, "datatype": datatype, "data": data} for name in names]
    v2_options = choices.choice([{}, {}, {"id": "100%:[1]"}, {"parameters": {"binary_data_output": True}}])
    path, body = choices.choice(
        [
            ("/predict", {"model": model, "inputs": dict.fromkeys(names, data), **options}),
            (f"/models/{model}/predict", {"inputs": data, **options}),
            (f"/v1/models/{model}:predict", {"instances": data}),
            (f"/invocations?model={model}", {"inputs": dict.fromkeys(names, data)}),
            (f"/v2/models/{model}/infer", {"inputs": tensors, **v2_options}),
        ]
    )
    text = json.dumps(body, **choices.choice([{}, {"separators": (",", ":")}, {"indent": 1}]))

    def filled(wrong):
        def number(_):
            return (
                choices.choice(ODD_NUMBERS)
                if choices.random() < wrong / text.count("#")
                else str(choices.randint(1, 9))
            )

        return re.sub('"#"', number, text).encode()

    wrong = choices.choice([0, 0, 0.3])
    return path, KEY | choices.choice(HEADERS), [filled(wrong) for _ in range(choices.randint(2, 10))]


@pytest.mark.parametrize("seed", range(20))
def test_every_way_gives_the_same_replies(server, seed):
    choices = random.Random(seed)
    kinds = [alike_requests(choices) for _ in range(8)]
    asked = [(path, body, headers) for path, headers, bodies in kinds for body in bodies]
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
