"""text-embeddings-inference's `/embed`, `/embed_sparse` and `/rerank`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values
from modelpool.service.dialects.tasks import (
    ANYTHING,
    COUNT,
    EMBEDDERS,
    FLAG,
    LIST,
    TEXT,
    TaskCall,
    best_first,
    one_of,
    refuse_token_ids,
)

CUTTING = {"truncate": FLAG, "truncation_direction": one_of("left", "right")}
EMBEDDING = {"normalize": FLAG, "prompt_name": TEXT, "dimensions": COUNT, **CUTTING}
_ERROR_TYPES = {400: "validation", 413: "validation", 429: "overloaded", 503: "unhealthy"}


class _TeiCall(TaskCall):
    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        body = {"error": message, "error_type": _ERROR_TYPES.get(status, "backend"), "code": code}
        return 422 if status == 400 else status, body


class EmbedCall(_TeiCall):
    tasks = EMBEDDERS
    FIELDS = EMBEDDING | {"inputs": ANYTHING}
    REQUIRED = ("inputs",)

    def inputs(self) -> Mapping[str, Any]:
        self.pass_on("normalize", *CUTTING)
        return {"text": refuse_token_ids(self.fields.pop("inputs")), "prompt_name": self.fields.get("prompt_name")}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        return self.vectors(outputs, self.fields.get("dimensions"), self.fields.get("normalize", True))


class SparseEmbedCall(EmbedCall):
    FIELDS = CUTTING | {"inputs": ANYTHING, "prompt_name": TEXT}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        return [
            [{"index": at, "value": row[at]} for at in np.flatnonzero(row).tolist()] for row in outputs["embedding"]
        ]


class RerankCall(_TeiCall):
    tasks = ("rerank",)
    FIELDS = CUTTING | {"query": TEXT, "texts": LIST, "raw_scores": FLAG, "return_text": FLAG}
    REQUIRED = ("query", "texts")

    def inputs(self) -> Mapping[str, Any]:
        self.pass_on(*CUTTING)
        self.options = {**self.options, "activation": "none" if self.fields.get("raw_scores") else "sigmoid"}
        return {"query": self.fields["query"], "text": self.fields["texts"]}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        scores, texts, with_text = outputs["score"], self.fields["texts"], self.fields.get("return_text")
        return [
            {"index": index, "score": scores[index]} | ({"text": texts[index]} if with_text else {})
            for index in best_first(scores)
        ]
