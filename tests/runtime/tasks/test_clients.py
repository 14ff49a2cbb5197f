"""Other servers' own clients, with only the URL changed."""

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

from support.samples import images

MINILM, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
TEXTS, QUERY = ["Stocks fell.", "A cat sat on the mat.", "It rained."], "Where did the cat sit?"


@pytest.fixture
def vectors(hub):
    return np.array(hub.outputs(MINILM, {"text": TEXTS})["embedding"])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 64}], ids=str)
def test_openai_embeds(hub, vectors, options):
    client = openai.OpenAI(base_url=f"{hub.url}/v1", api_key="-")
    reply = client.embeddings.create(model=f"sentence-transformers/{MINILM}", input=TEXTS, **options)
    cut = vectors[:, : options.get("dimensions")]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    np.testing.assert_allclose([one.embedding for one in reply.data], expected, atol=1e-5)
    assert reply.usage.total_tokens == 5 + 9 + 5


def test_openai_lists_models_and_reads_errors(hub):
    client = openai.OpenAI(base_url=f"{hub.url}/v1", api_key="-")
    assert MINILM in [model.id for model in client.models.list()]
    assert client.models.retrieve(MINILM).id == MINILM
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model="minilm", input="x")
    assert (caught.value.code, caught.value.type) == ("not_found", "invalid_request_error")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model=MINILM, input=[[9906, 1917]])


def test_langchain(hub, vectors):
    client = OpenAIEmbeddings(model=MINILM, base_url=f"{hub.url}/v1", api_key="-", check_embedding_ctx_length=False)
    np.testing.assert_allclose(client.embed_documents(TEXTS), vectors, atol=1e-5)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_cohere(hub, kind):
    logits = np.array(hub.outputs(RERANKER, {"query": QUERY, "text": TEXTS})["score"])
    client = kind(api_key="-", base_url=hub.url)
    results = client.rerank(model=RERANKER, query=QUERY, documents=TEXTS, top_n=2).results
    assert [one.index for one in results] == list(np.argsort(-logits)[:2])
    assert results[0].relevance_score == pytest.approx(1 / (1 + np.exp(-logits[1])), abs=1e-5)
    with pytest.raises(cohere.BadRequestError, match="rerank"):
        client.rerank(model=MINILM, query=QUERY, documents=TEXTS)


def test_inference_client(hub, vectors):
    np.testing.assert_allclose(
        InferenceClient(f"{hub.url}/models/{MINILM}").feature_extraction(TEXTS), vectors, atol=1e-5
    )
    client, image = InferenceClient(f"{hub.url}/models/resnet-50"), images()["jpeg"]
    expected = hub.post("/models/resnet-50/predict", content=image).json()["outputs"]
    for count, labels in ((5, client.image_classification(image)), (2, client.image_classification(image, top_k=2))):
        assert (len(labels), labels[0].label) == (count, expected["label"][0])
        assert labels[0].score == pytest.approx(expected["score"][0])
