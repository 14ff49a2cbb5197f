"""Which of a folder's methods runs, and what its caller reads."""

import pytest

from support import models, tasks
from support.editions import (
    bare,
    graph,
    same,
    tokens,
    wait_for_answer,
    without,
)
from support.files import publish
from support.server import assert_error, serving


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
