import os

import pytest

from support.server import serving

os.environ.update(DO_NOT_TRACK="1", LANGSMITH_TRACING="false", TOKENIZERS_PARALLELISM="false")

USUAL = {
    "embeddings": ["sentence-transformers/all-MiniLM-L6-v2"],
    "rerank": ["cross-encoder/ms-marco-MiniLM-L6-v2"],
    "image_classifier": ["microsoft/resnet-50"],
}
MORE = {
    "embeddings": [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
    "text_classifier": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
    "image_classifier": ["google/vit-base-patch16-224"],
    "image_embeddings": ["facebook/dinov2-small"],
}


def models(config):
    more = MORE if config.getoption("--every-model") else {}
    return {kind: USUAL.get(kind, []) + more.get(kind, []) for kind in USUAL | MORE}


def pytest_generate_tests(metafunc):
    for kind, names in models(metafunc.config).items():
        if kind in metafunc.fixturenames:
            metafunc.parametrize(kind, names)


@pytest.fixture(scope="session")
def hub(request):
    """One server for all the models. HUB_EXPORTS names a cache folder that outlasts the run."""
    sources = [f"hf://{name}" for names in models(request.config).values() for name in names]
    kept = ["--cache-dir", folder] if (folder := os.environ.get("HUB_EXPORTS")) else []
    with serving(*sources, *kept, wait=300 * len(sources)) as server:
        yield server
