"""Other servers' own clients, with only the URL changed."""

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

from support.samples import as_wav, images, recording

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


def test_cohere_embeds_with_the_models_prompts(hub):
    client = cohere.ClientV2(api_key="-", base_url=hub.url)
    for input_type, prompt in (("search_query", "query"), ("search_document", "passage"), ("clustering", None)):
        expected = hub.outputs("chain", {"text": TEXTS} | ({"prompt_name": prompt} if prompt else {}))["embedding"]
        reply = client.embed(model="chain", texts=TEXTS, input_type=input_type, embedding_types=["float"])
        np.testing.assert_allclose(reply.embeddings.float_, expected, atol=1e-5)


def test_sparse_vectors(hub):
    (dense,) = hub.outputs("sparse", "a cat")["embedding"]
    (sparse,) = hub.post("/embed_sparse", json={"model": "sparse", "inputs": "a cat"}).json()
    assert {one["index"]: one["value"] for one in sparse} == {at: value for at, value in enumerate(dense) if value}


def test_inference_client_on_the_other_tasks(hub):
    def client(name):
        return InferenceClient(f"{hub.url}/models/{name}")

    (entities,) = hub.outputs("entities", QUERY)["entities"]
    found = client("entities").token_classification(QUERY)
    assert [(one.entity_group, one.word) for one in found] == [(one["label"], one["text"]) for one in entities] != []

    expected = hub.outputs("answers", {"question": QUERY, "context": TEXTS[1]})
    answer = client("answers").question_answering(QUERY, TEXTS[1])
    assert ([answer.answer], [answer.end]) == (expected["answer"], expected["end"])

    expected = hub.outputs("zero_shot", {"text": QUERY, "labels": ["rain", "cats"]})
    best, _ = client("zero_shot").zero_shot_classification(QUERY, ["rain", "cats"])
    assert ([best.label], [best.score]) == (expected["label"], pytest.approx(expected["score"]))

    image = images()["jpeg"]
    reply = hub.post("/models/detector/predict?threshold=0.01", content=image, headers={"content-type": "image/jpeg"})
    (objects,), found = reply.json()["outputs"]["objects"], client("detector").object_detection(image, threshold=0.01)
    assert [(one.label, one.box.ymax) for one in found] == [(one["label"], int(one["box"][3])) for one in objects] != []

    sound = as_wav(recording(1))
    reply = hub.post("/models/speech/predict", content=sound, headers={"content-type": "audio/wav"})
    assert [client("speech").automatic_speech_recognition(sound).text] == reply.json()["outputs"]["text"] != [""]
