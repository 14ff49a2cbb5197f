"""A version is the files that its Manifest names: none is overlooked, and losing one never makes it something less."""

import gc
import itertools
import json
import random
import re
import time
from contextlib import contextmanager, suppress

import joblib
import numpy as np
import pytest
from fastapi.testclient import TestClient
from sklearn.linear_model import LinearRegression
from tokenizers import Tokenizer

from modelpool.service import create_app
from support import models, tasks
from support.server import assert_error, eventually, serving
from support.traffic import traffic

NUMBERS = itertools.count()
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
WHERE = """\
from pathlib import Path


def load(folder):
    global home
    home = Path(folder)


def predict(name: str):
    try:
        (home / name).write_text("changed")
    except OSError as error:
        refusal = type(error).__name__
    else:
        refusal = "none"
    return {"folder": str(home), "file": __file__, "refusal": refusal}
"""
SLOW = """\
import time
from pathlib import Path


def load(folder):
    Path({began!r}).touch()
    while not Path({gate!r}).exists():
        time.sleep(0.02)


def predict(x: list[float]):
    return {{"y": x}}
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


def put(path, content):
    """Writes a file whole, so that no reader sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (hidden := path.with_name(".partial")).write_bytes(content.encode() if isinstance(content, str) else content)
    hidden.replace(path)


def publish(place, files):
    """Makes a folder appear with all of its files at once."""
    for name, content in files.items():
        put(place.with_name(".partial") / name, content)
    place.with_name(".partial").rename(place)
    return place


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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--trust-models", *QUICK) as server:
        yield server


@pytest.fixture
def place(folder):
    """The folder for this test's own model."""
    return folder / f"m{next(NUMBERS)}"


# Which method runs, and what its caller reads


@pytest.fixture(scope="module")
def strict(server, folder):
    """Two handlers: one has the graph's input among its own, and the other has not."""
    refuses = '    if min({0}) < -100:\n        raise ValueError("bad `port`, `max_body` and `trust_models`")\n'
    for name, first in (("overlapping", "x"), ("renaming", "amount")):
        code = f"def before({first}: list[float], rate: list[float]):\n{refuses.format(first)}"
        code += f'    return {{"x": [one * other for one, other in zip({first}, rate)]}}\n'
        publish(folder / name, {"model.onnx": graph(2).SerializeToString(), "handler.py": code})
    wait_for_answer(server, "overlapping", {"x": [1], "rate": [5]}, bare(2, [5]))
    wait_for_answer(server, "renaming", {"amount": [1], "rate": [5]}, bare(2, [5]))
    return server


@pytest.mark.parametrize(("model", "named"), [("overlapping", '"rate"'), ("renaming", "amount")])
def test_a_handler_answers_unless_a_method_is_named(strict, model, named):
    assert_error(strict.predict(model, {"x": [1, 2]}), 400, named)
    assert strict.outputs(model, {"x": [1, 2]}, method="forward") == bare(2)


def test_a_handlers_error_reaches_the_caller_in_its_own_words(strict):
    reply = strict.predict("renaming", {"amount": [-200], "rate": [1]})
    assert_error(reply, 400, "bad `port`, `max_body` and `trust_models`")


def test_each_transformers_folder_is_named_for_itself_and_leads_with_its_task(tmp_path):
    with serving(tasks.embedder(tmp_path / "minilm"), tasks.classifier(tmp_path / "mood")) as server:
        assert [row["name"] for row in server.get("/models").json()["models"]] == ["minilm", "mood"]
        assert [server.meta(name)["inputs"][0]["name"] for name in ("minilm", "mood")] == ["text", "text"]
        assert same(server.outputs("minilm", ["a cat"]), {"embedding": [tasks.embedding("a cat")]})
        best = tasks.run_text(tasks.text_graph(len(tasks.LABELS)), "a cat").argmax()
        assert server.outputs("mood", {"text": ["a cat"]})["label"] == [tasks.LABELS[best]]

        tensors = tokens(tasks.tokenizer(), "a cat")
        lists = {name: array.tolist() for name, array in tensors.items()}
        assert same(server.outputs("minilm", lists), models.direct(tasks.text_graph(), tensors))
        assert_error(server.predict("minilm", without(lists, "attention_mask")), 400)


# Files that must not be overlooked


def test_a_handler_with_none_of_the_known_functions_fails_the_load(server, place):
    code = "def preprocess(x):\n    return x\n\n\ndef postprocess(y):\n    return y\n"
    publish(place, {"model.onnx": graph(2).SerializeToString(), "handler.py": code})
    eventually(lambda: server.states(place.name).get("1") in ("ready", "failed"))
    assert server.states(place.name) == {"1": "failed"}
    words = set(re.findall(r"\w+", error_of(server, place.name)))
    assert words >= {"before", "after", "predict", "preprocess", "postprocess"}
    assert_error(server.predict(place.name, {"x": [1, 2]}), 503)


def test_a_folder_with_only_a_before_handler_is_listed_as_failed(server, place):
    publish(place, {"handler.py": 'def before(x: list[float]):\n    return {"x": x}\n'})
    (row,) = eventually(lambda: [row for row in rows(server, place.name).values() if row["error"]])
    assert (row["state"], bool(re.search(r"\b(before|predict)\b", row["error"]))) == ("failed", True), row


@pytest.fixture(scope="module")
def among_graphs(tmp_path_factory):
    """A server that trusts no pickle, and the one of its three sources that has no graph yet."""
    graphs, texts, alone = (tmp_path_factory.mktemp("source") for _ in range(3))
    models.save(graph(2), graphs / "lone.onnx")
    models.save(graph(2), graphs / "versioned/1/model.onnx")
    tasks.embedder(texts / "minilm")
    for path in (graphs / "churn", graphs / "versioned/1/scaler", texts / "topics", alone / "first"):
        joblib.dump(LinearRegression().fit([[0], [1]], [0, 1]), path.with_suffix(".joblib"))
    with serving(graphs, texts, alone, *QUICK) as server:
        yield server, alone


@pytest.mark.parametrize(("pickle", "neighbour"), [("churn", "lone"), ("topics", "minilm")])
def test_a_lone_pickle_among_graphs_is_a_model(among_graphs, pickle, neighbour):
    server, _ = among_graphs
    assert (server.states(pickle), server.states(neighbour)) == ({"1": "failed"}, {"1": "ready"})
    assert "--trust-models" in error_of(server, pickle)


def test_a_pickle_stays_a_model_when_a_graph_arrives_beside_it(among_graphs):
    server, source = among_graphs
    assert "--trust-models" in error_of(server, "first")
    put(source / "second.onnx", graph(2).SerializeToString())
    wait_for_answer(server, "second", {"x": [1, 2]}, bare(2))
    assert "--trust-models" in error_of(server, "first")


def test_a_pickle_beside_a_versions_graph_is_named_in_its_warning(among_graphs):
    server, _ = among_graphs
    assert server.outputs("versioned", {"x": [1, 2]}) == bare(2)
    assert "scaler.joblib" in (rows(server, "versioned")["1"]["warning"] or "")


# Files that go missing, come late or change


@pytest.mark.parametrize(("kind", "name"), [(Handled, "handler.py"), (Text, "modules.json")])
def test_a_version_that_loses_a_file_keeps_answering_until_an_admin_loads_it(server, place, kind, name):
    (serve(server, place, kind) / "1" / name).unlink()
    keeps_answering(server, place.name, kind, until=lambda: name in error_of(server, place.name))
    if name == "handler.py":
        server.post(f"/models/{place.name}/load").raise_for_status()
        assert (server.outputs(place.name, kind.inputs), error_of(server, place.name)) == (bare(1), "")


@pytest.mark.parametrize(
    ("kind", "name", "lacked"),
    [(Handled, "handler.py", "handler"), (Handled, "handler.py", "after"), (Text, "modules.json", "modules.json")],
)
def test_a_new_version_is_held_until_it_has_what_the_default_has(server, place, kind, name, lacked):
    files = kind.files(edition(kind, 2))
    part = {name: files[name].partition(b"def after")[0]} if lacked == "after" else {}
    publish(serve(server, place, kind) / "2", without(files, name) | part)
    keeps_answering(server, place.name, kind, until=lambda: server.states(place.name).get("2") == "failed")
    assert lacked in error_of(server, place.name, "2")

    put(place / "2" / name, files[name])
    wait_for_answer(server, place.name, kind.inputs, kind.answer(edition(kind, 2)), version="2")
    assert error_of(server, place.name, "2") == ""


def test_an_admin_lets_a_held_version_in(server, place):
    publish(serve(server, place, Handled) / "2", {"model.onnx": graph(2).SerializeToString()})
    keeps_answering(server, place.name, Handled, until=lambda: server.states(place.name).get("2") == "failed")
    server.post(f"/models/{place.name}/load").raise_for_status()
    reply = server.predict(place.name, Handled.inputs).json()
    assert (reply["version"], reply["outputs"]) == ("2", bare(2))


@pytest.mark.parametrize(("pooling", "last"), [("1_Pooling", "modules.json"), ("pooling", "pooling/config.json")])
def test_a_task_file_that_is_copied_last_gives_the_right_embeddings(server, place, pooling, last):
    """modules.json says where the pooling's file is, so its usual place is not the only one."""
    files = Text.files(edition(Text, 1))
    files[f"{pooling}/config.json"] = files.pop("1_Pooling/config.json")
    files["modules.json"] = files["modules.json"].replace(b"1_Pooling", pooling.encode())
    publish(place, without(files, last))
    eventually(lambda: server.states(place.name).get("1") in ("ready", "failed"))
    put(place / last, files[last])
    wait_for_answer(server, place.name, Text.inputs, Text.answer(edition(Text, 1)))


@pytest.mark.parametrize("layout", ["folder", "lone file"])
def test_editing_a_data_file_is_a_reload(server, place, layout):
    old, new = (Handled.answer(edition(Handled, 1) | {"offset.txt": number}) for number in (1, 2))
    if layout == "folder":
        home = serve(server, place, Handled) / "1"
    else:
        home, files = place.parent, Handled.files(edition(Handled, 1))
        names = {"handler.py": f"{place.name}.handler.py", "model.onnx": f"{place.name}.onnx"}
        for name in reversed(Handled.names):  # the graph comes last
            put(home / names.get(name, name), files[name])
        wait_for_answer(server, place.name, Handled.inputs, old)

    with traffic(lambda: server.outputs(place.name, Handled.inputs), 1) as answers:
        eventually(lambda: answers)
        put(home / "offset.txt", "2")
        eventually(lambda: answers[-1] != old)
        seen = len(answers)
        eventually(lambda: len(answers) > seen + 20)
    first = next(at for at, answer in enumerate(answers) if answer != old)
    assert [answer for answer in answers[first:] if answer != new][:1] == []


@pytest.fixture(scope="module")
def writer(server, folder):
    """The folder of a handler that tries to write the file that it is asked to."""
    home = publish(folder / "writer", {"handler.py": WHERE, "data.txt": "as it was"})
    eventually(lambda: server.states("writer") == {"1": "ready"})
    return home


def test_a_handler_runs_from_a_private_copy_of_its_folder(server, writer):
    told = server.outputs("writer", {"name": "data.txt"})
    assert told["file"] == f"{told['folder']}/handler.py"
    assert not writer.samefile(told["folder"])
    assert (writer / "data.txt").read_text() == "as it was"


@pytest.mark.parametrize("name", ["data.txt", "new.txt"])
def test_a_handler_cannot_write_into_its_folder(server, writer, name):
    assert server.outputs("writer", {"name": name})["refusal"] == "PermissionError"


# Loading and unloading


@contextmanager
def slow_model(place, signals):
    """A model whose load lasts until the block ends. Yields a function that says whether the load has begun."""
    began, gate = signals / "began", signals / "gate"
    publish(place, {"handler.py": SLOW.format(began=str(began), gate=str(gate))})
    try:
        yield began.exists
    finally:
        gate.touch()


def test_a_slow_load_holds_up_no_other_at_start_up(tmp_path):
    others = [models.save(graph(2), tmp_path / "models" / f"{name}.onnx").stem for name in ("a", "z")]
    slow = slow_model(tmp_path / "models/m", tmp_path)
    with slow as has_begun, serving(tmp_path / "models", "--trust-models", wait=False) as server:
        eventually(has_begun)
        eventually(lambda: all(server.states(name) == {"1": "ready"} for name in others))
        assert [server.outputs(name, {"x": [1, 2]}) for name in others] == [bare(2)] * 2
        assert server.states("m") == {"1": "loading"}


def test_a_slow_load_holds_up_no_other_later(server, place, tmp_path):
    with slow_model(place, tmp_path) as has_begun:
        eventually(has_begun)
        put(place.with_name("quick.onnx"), graph(2).SerializeToString())
        eventually(lambda: server.states("quick") == {"1": "ready"})
        assert (server.outputs("quick", {"x": [1, 2]}), server.states(place.name)) == (bare(2), {"1": "loading"})
    wait_for_answer(server, place.name, {"x": [3]}, {"y": [3]})


def count_tokenizers():
    """The collector doesn't track them, so they are found through what holds them. Frozen objects aren't seen."""
    return len({id(one) for one in gc.get_referents(*gc.get_objects()) if type(one) is Tokenizer})


def test_unloading_a_text_model_frees_its_tokenizer(tmp_path, monkeypatch):
    tasks.embedder(tmp_path / "minilm")
    monkeypatch.setenv("MODELPOOL_ADMIN_KEY", key := "a-key-for-this-test-only")
    expected = {"embedding": [tasks.embedding("a cat")]}
    gc.collect()
    gc.disable()
    try:
        before = count_tokenizers()
        with TestClient(create_app(tmp_path), "http://127.0.0.1", headers={"authorization": f"Bearer {key}"}) as client:
            assert same(client.post("/predict", json={"inputs": {"text": ["a cat"]}}).json()["outputs"], expected)
            assert count_tokenizers() > before
            gc.freeze()  # as the server does once its models have loaded
            client.post("/models/minilm/unload").raise_for_status()
            gc.unfreeze()
            eventually(lambda: count_tokenizers() <= before, 10)
    finally:
        gc.unfreeze()
        gc.enable()


# Every answer is that of a complete version


def stalling_points(name, content):
    """The lengths at which a part of the file is plainly incomplete. None for a file that only comes whole."""
    if name == "handler.py":
        return [0, *(content.index(start) + more for start in (b"def before", b"def after") for more in (0, 7))]
    return range(len(content) // 2) if name.endswith((".onnx", ".json")) else None


class Copier:
    """Changes a model's newest version in careless ways, and records each complete state that a version has had."""

    def __init__(self, server, place, kind, seed):
        self.server, self.place, self.kind, self.random = server, serve(server, place, kind), kind, random.Random(seed)
        self.version, self.editions = "1", edition(kind, 1)
        self.complete = {"1": [kind.answer(self.editions)]}

    def steps(self):
        names = self.kind.names
        steps = [(self.delete, name) for name in names]
        steps += [(self.rewrite, name) for name in self.random.sample(names, 2)]
        can_stall = [name for name in names if name.endswith((".onnx", ".json", "handler.py"))]
        steps += [(self.copy_slowly, name) for name in self.random.sample(can_stall, 2)]
        steps += [(self.copy_in_a_version, self.random.sample(names, len(names))) for _ in range(2)]
        self.random.shuffle(steps)
        return steps

    def rewrite(self, name):
        put(self.place / self.version / name, self._next_edition(name)[name])

    def copy_slowly(self, name):
        self._copy(name, self._next_edition(name)[name])

    def delete(self, name):
        (self.place / self.version / name).unlink()
        self._stall()
        self.rewrite(name)

    def copy_in_a_version(self, order):
        self.version = str(int(self.version) + 1)
        files = self._next_edition(*order)
        for at, name in enumerate(order):
            if at:
                self._stall()
            if self.random.random() < 0.3:
                self._copy(name, files[name])
            else:
                put(self.place / self.version / name, files[name])

    def wait_until_served(self):
        wait_for_answer(self.server, self.place.name, self.kind.inputs, self.complete[self.version][-1], self.version)

    def _next_edition(self, *names):
        self.editions = self.editions | {name: self.editions[name] + 1 for name in names}
        self.complete.setdefault(self.version, []).append(self.kind.answer(self.editions))
        return self.kind.files(self.editions)

    def _copy(self, name, content):
        path = self.place / self.version / name
        if not (points := stalling_points(name, content)):
            put(path, content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb", buffering=0) as file:
            file.write(content[: (point := self.random.choice(points))])
            self._stall()
            file.write(content[point:])

    def _stall(self):
        """Gives the server time to find fault with the files, or else to load them wrongly."""
        time.sleep(3 * POLL)
        if (self.place / self.version / "model.onnx").exists():
            with suppress(AssertionError):
                eventually(lambda: error_of(self.server, self.place.name, self.version), 1.5)


@pytest.mark.parametrize(("kind", "seed"), [(Handled, 0), (Text, 0)])
@pytest.mark.slow
def test_every_answer_is_that_of_a_complete_version_whatever_happens_to_the_files(server, place, kind, seed):
    copier, done = Copier(server, place, kind, seed), []

    def ask():
        time.sleep(0.01)
        return server.predict(place.name, kind.inputs).json(), len(done)

    with traffic(ask, 2) as replies:
        for step, names in copier.steps():
            done.append((step.__name__, names))
            step(names)
            if copier.random.random() < 0.3:  # otherwise the next step meets a load that is under way
                copier.wait_until_served()
        copier.wait_until_served()
    for reply, steps in replies:
        answers = copier.complete.get(reply.get("version"), [])
        assert any(same(reply["outputs"], answer) for answer in answers), f"{reply} after {done[:steps]}"
    assert {reply["version"] for reply, _ in replies} > {"1"}
