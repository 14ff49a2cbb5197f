"""A task is one module and one line of the registry. This module is also the toy task's."""

import gc
import weakref

import numpy as np
import pytest

from modelpool.runtime import LoadError, load
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.tasks.config import find_output
from modelpool.runtime.tasks.reading import find_task
from modelpool.runtime.tasks.registry import TASKS
from modelpool.runtime.tasks.task import Postprocessor, TaskDefinition
from modelpool.runtime.tasks.text import TextProcessor
from support import tasks


class TokenCounter(Postprocessor):
    def __init__(self, config, forward):
        self.outputs = (find_output(forward, "last_hidden_state"),)

    def __call__(self, results, context, options):
        return {"count": np.array([results[0]["last_hidden_state"].shape[1]])}


TOY = TaskDefinition(
    method="count",
    recognise=lambda config: "config.json" if config.architecture.endswith("ForCounting") else None,
    preprocessor=lambda config, forward: TextProcessor(config, forward, ("text",)),
    postprocessor=TokenCounter,
)


def find(folder, **settings):
    with load(folder / "model.onnx") as program:
        run = program.predictor().run
        return find_task(
            folder, TaskSettings(**settings), program.method("forward"), lambda row: run(row, method="forward")
        )


def test_a_registered_task_is_recognised_and_runs(tmp_path, monkeypatch):
    config = {"architectures": ["BertForCounting"], "model_type": "bert"}
    folder = tasks.embedder(tmp_path, {"config.json": config, "modules.json": None})
    assert "has no task that is supported" in find(folder)
    monkeypatch.setitem(TASKS, "token-counting", f"{__name__}:TOY")
    texts = ["a cat sat", "rain"]
    with load(folder) as program:
        assert program.method("count").output("count").dtype == "int64"
        counts = program.predictor().run({"text": texts}, method="count")["count"]
    assert counts.tolist() == [len(tasks.tokenizer().encode(text)) for text in texts]


def test_the_task_setting_is_checked_against_the_registry(tmp_path, monkeypatch):
    folder = tasks.embedder(tmp_path)
    with pytest.raises(LoadError, match=r'unknown task "embedding"; did you mean "embeddings"\?'):
        find(folder, task="embedding")
    monkeypatch.setitem(TASKS, "token-counting", f"{__name__}:TOY")
    assert find(folder, task="token-counting").method.name == "count"


@pytest.mark.parametrize("model", [tasks.embedder, tasks.classifier])
def test_a_dropped_task_frees_its_tokenizer_with_no_garbage_collection(tmp_path, model):
    task = find(model(tmp_path))
    gc.disable()
    try:
        holders = [weakref.ref(one) for one in (task.front, task.front._tokeniser, task.front._whole_ids)]
        del task
        assert [holder() for holder in holders] == [None] * 3
    finally:
        gc.enable()
