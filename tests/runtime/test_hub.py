"""`hf://` sources, from a cache laid out as the hub's client lays it out."""

import huggingface_hub.constants
import numpy as np
import pytest

from modelpool.runtime import load
from modelpool.runtime.repository.sources import resolve
from support import models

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
