"""The one table of inference routes. Requests are matched against it, and the API's schema is made from it."""

import re
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from modelpool.service.dialects.call import Call, Target
from modelpool.service.dialects.cohere import CohereEmbedCall, CohereV1Call, CohereV2Call
from modelpool.service.dialects.hugging_face import InferenceClientCall
from modelpool.service.dialects.mlflow import InvocationsCall
from modelpool.service.dialects.native import NativeCall
from modelpool.service.dialects.openai import EmbeddingsCall
from modelpool.service.dialects.openai_audio import TranscriptionCall
from modelpool.service.dialects.openai_text import ChatCall, CompletionCall
from modelpool.service.dialects.tei import EmbedCall, RerankCall, SparseEmbedCall
from modelpool.service.dialects.v1 import V1Call
from modelpool.service.dialects.v2 import V2Call


class Route(NamedTuple):
    path: str
    dialect: type[Call]
    summary: str


Match: TypeAlias = tuple[type[Call], Target]

ROUTES = [
    Route("/predict", NativeCall, "Run a model. `GET /models/{name}/example` gives a body to start from."),
    Route("/models/{name}/predict", NativeCall, "Run the named model."),
    Route("/v2/models/{name}/infer", V2Call, "Run a model by the Open Inference Protocol."),
    Route("/v2/models/{name}/versions/{version}/infer", V2Call, "The same, for one version."),
    Route("/v1/models/{name}:predict", V1Call, "Run a model as TensorFlow Serving and KServe do."),
    Route("/v1/models/{name}/versions/{version}:predict", V1Call, "The same, for one version."),
    Route("/invocations", InvocationsCall, "SageMaker's and MLflow's route. It takes `/predict`'s bodies."),
    Route("/v1/embeddings", EmbeddingsCall, "Embed texts, as OpenAI does."),
    Route("/v1/chat/completions", ChatCall, "Answer messages, as OpenAI does."),
    Route("/v1/completions", CompletionCall, "Continue a prompt, as OpenAI does."),
    Route("/v1/audio/transcriptions", TranscriptionCall, "Transcribe a recording in a form, as OpenAI does."),
    Route("/v1/rerank", CohereV1Call, "Rank documents for a query, as Cohere and Jina do."),
    Route("/v2/rerank", CohereV2Call, "Rank documents for a query, as Cohere does."),
    Route("/v2/embed", CohereEmbedCall, "Embed texts or images, as Cohere does."),
    Route(
        "/embed_sparse", SparseEmbedCall, "Give each vector's values that are not 0, as text-embeddings-inference does."
    ),
    Route("/embed", EmbedCall, "Embed texts, as text-embeddings-inference does."),
    Route("/rerank", RerankCall, "Rank texts for a query, as text-embeddings-inference does."),
    Route("/models/{name}", InferenceClientCall, "Run a model's task, for huggingface_hub's InferenceClient."),
]
_PATTERNS = [(re.compile(re.sub(r"\{\w+\}", "([^/]+)", route.path)), route.dialect) for route in ROUTES]
_UNSUPPORTED = re.compile(
    r"/v2/(?:models/.+/)?(?P<v2>systemsharedmemory|cudasharedmemory|logging|trace(?=/setting)|generate(?:_stream)?$).*"
    r"|/v1/models/[^/]+(?:/(?P<labels>labels)/.*|(?:/versions/[^/]+)?:(?P<v1>explain|classify|regress))"
)


def unsupported_feature(path: str) -> str | None:
    """The name of the part of another server's API that a path belongs to, if we lack it."""
    found = _UNSUPPORTED.fullmatch(path)
    return found[found.lastindex or 0] if found else None


def route_of(path: str) -> str:
    return next(route.path for route, (pattern, _) in zip(ROUTES, _PATTERNS, strict=True) if pattern.fullmatch(path))


@lru_cache(maxsize=256)
def match_route(path: str) -> Match | None:
    for pattern, dialect in _PATTERNS:
        if found := pattern.fullmatch(path):
            return dialect, Target(*found.groups())
    return None
