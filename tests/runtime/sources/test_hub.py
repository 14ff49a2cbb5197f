"""`hf://` sources, from a cache laid out as the hub's client lays it out."""

import json

import huggingface_hub.constants
import numpy as np
import pytest

from modelpool.runtime import LoadError, load
from modelpool.runtime.sources.source import resolve
from support import models, tasks

COMMIT = "a" * 40


@pytest.fixture
def cache(tmp_path, monkeypatch):
    home = tmp_path / "hub/models--org--repo"
    models.save(models.dense(), home / "blobs/model.onnx", save_as_external_data=True, location="weights")
    (snapshot := home / "snapshots" / COMMIT / "onnx").mkdir(parents=True)
    for blob in (home / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../../blobs/{blob.name}")
    (home / "refs").mkdir()
    (home / "refs/main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return home


@pytest.mark.parametrize("address", ["hf://org/repo/onnx/model.onnx", "hf://models/org/repo@main/onnx/model.onnx"])
@pytest.mark.parametrize("options", [{}, {"verification": "full"}, {"precision": "int8"}, {"isolate": True}], ids=str)
def test_an_offline_cache_serves_and_is_left_as_it_is(cache, address, options):
    before, source, row = set(cache.rglob("*")), resolve(address), np.ones((1, 64), np.float32)
    with load(source.path, **options) as program:
        np.testing.assert_allclose(program.predictor()(row), models.direct(models.dense(), {"x": row})["y"], atol=0.01)
    assert (source.name, set(cache.rglob("*"))) == ("repo", before)


def test_the_weights_come_from_the_graphs_commit(cache, monkeypatch):
    download = huggingface_hub.hf_hub_download

    def download_as_the_branch_moves(*arguments, **options):
        path = download(*arguments, **options)
        (cache / "refs/main").write_text("b" * 40)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_as_the_branch_moves)
    assert COMMIT in resolve("hf://org/repo/onnx/model.onnx").path.parts


ADDRESSES = ["hf://org/repo", "hf://org/repo/onnx/model.onnx"]
NEEDED = ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
NEEDED += ["tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def snapshot(cache):
    """As sentence-transformers leaves it, with no list of the repository's files."""
    for link in (cache / "snapshots" / COMMIT / "onnx").iterdir():
        link.unlink()
    files = {"sentence_bert_config.json": {"max_seq_length": tasks.MAX_TOKENS}, "config_sentence_transformers.json": {}}
    return tasks.embedder(cache / "snapshots" / COMMIT, files, place="onnx/model.onnx")


def embed(address):
    with load(resolve(address).path) as program:
        return program.predictor().run({"text": ["a cat"]})["embedding"][0]


def list_files(cache, snapshot):
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "b" * 40} for name in names}}
    (cache / "trees").mkdir()
    (cache / f"trees/{COMMIT}.json").write_text(json.dumps(listing))


@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("missing", NEEDED)
def test_a_partly_cached_model_names_the_missing_file(cache, snapshot, address, is_listed, missing):
    if is_listed:  # as an interrupted download leaves it
        list_files(cache, snapshot)
    (snapshot / missing).unlink()
    with pytest.raises(LoadError, match=missing):
        embed(address)


@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize("record", ["none", "listing", "mark"])
def test_a_whole_model_serves_offline(cache, snapshot, address, record):
    if record != "none":
        (snapshot / "sentence_bert_config.json").unlink()
    if record == "listing":
        list_files(cache, snapshot)
    if record == "mark":
        (cache / ".no_exist" / COMMIT).mkdir(parents=True)
        (cache / ".no_exist" / COMMIT / "sentence_bert_config.json").touch()
    np.testing.assert_allclose(embed(address), tasks.embedding("a cat"), atol=1e-5)


def test_missing_weights_are_named(cache):
    (cache / "snapshots" / COMMIT / "onnx/weights").unlink()
    with pytest.raises(LoadError, match="onnx/weights is not in the cache"):
        resolve("hf://org/repo/onnx/model.onnx")
