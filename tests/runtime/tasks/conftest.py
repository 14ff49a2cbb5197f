import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelpool.runtime.library.torchvision_import import import_torchvision
from support.server import run_cli, serving

import_torchvision()  # before transformers tries to
os.environ.update(DO_NOT_TRACK="1", LANGSMITH_TRACING="false", TOKENIZERS_PARALLELISM="false")

# A name with no slash is that of a function in tiny_hub.
USUAL = {
    "embeddings": ["sentence-transformers/all-MiniLM-L6-v2"],
    "prompted": ["chain", "static", "sparse", "chat_embedder"],
    "rerank": ["cross-encoder/ms-marco-MiniLM-L6-v2", "chat_reranker"],
    "image_classifier": ["microsoft/resnet-50"],
    "timm_model": ["timm_classifier"],
    "dual_encoder": ["clip"],
    "tagger": ["entities"],
    "reader": ["answers"],
    "nli": ["zero_shot"],
    "detector": ["detector"],
    "listener": ["speech"],
}
MORE = {
    "embeddings": [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",
        "intfloat/e5-small-v2",
    ],
    "text_classifier": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
    "image_classifier": ["google/vit-base-patch16-224"],
    "timm_model": ["timm/resnet18.a1_in1k"],
    "image_embeddings": ["facebook/dinov2-small"],
    "dual_encoder": ["siglip"],
    "tagger": ["dslim/bert-base-NER"],
    "reader": ["distilbert/distilbert-base-cased-distilled-squad"],
    "nli": ["cross-encoder/nli-MiniLM2-L6-H768"],
    "detector": ["facebook/detr-resnet-50"],
    "listener": ["facebook/wav2vec2-base-960h"],
}


def models(config):
    more = MORE if config.getoption("--every-model") else {}
    return {kind: USUAL.get(kind, []) + more.get(kind, []) for kind in USUAL | MORE}


def pytest_generate_tests(metafunc):
    for kind, names in models(metafunc.config).items():
        if kind in metafunc.fixturenames:
            metafunc.parametrize(kind, names)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """HUB_EXPORTS names one that outlasts the run."""
    return Path(os.environ.get("HUB_EXPORTS") or tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def original(folder):
    """What a model's own library loads it from."""
    return lambda name: name if "/" in name else str(folder / "originals" / name)


@pytest.fixture(scope="session")
def hub(request, folder, original):
    """One server for all the models. It exports those of the hub, and `modelpool export` does the others."""
    from support import tiny_hub

    names = [name for names in models(request.config).values() for name in names]
    tiny = [name for name in names if "/" not in name]
    new = [name for name in tiny if not (folder / "exports" / name).exists()]
    for name in new:
        tiny_hub.save(name, Path(original(name)))
    with ThreadPoolExecutor(2) as threads:
        runs = threads.map(lambda name: run_cli("export", original(name), "-o", folder / "exports" / name), new)
        assert not [done.stderr for done in runs if done.returncode]
    sources = [folder / "exports" / name if name in tiny else f"hf://{name}" for name in names]
    with serving(*sources, "--cache-dir", folder / "cache", "--timeout", 300, wait=300 * len(sources)) as server:
        yield server
