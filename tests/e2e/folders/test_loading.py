"""A load holds up no other, and an unload frees what the model held."""

import gc
from contextlib import contextmanager

from fastapi.testclient import TestClient
from tokenizers import Tokenizer

from modelpool.service import create_app
from support import models, tasks
from support.editions import (
    bare,
    graph,
    same,
    wait_for_answer,
)
from support.files import publish, put
from support.server import eventually, serving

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
