"""A version is the files that its Manifest names: none is overlooked, and losing one never makes it something less."""

import re

import joblib
import pytest
from sklearn.linear_model import LinearRegression

from support import models, tasks
from support.editions import (
    QUICK,
    Handled,
    Text,
    bare,
    edition,
    error_of,
    graph,
    keeps_answering,
    rows,
    serve,
    wait_for_answer,
    without,
)
from support.files import publish, put
from support.server import assert_error, eventually, serving
from support.traffic import traffic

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
