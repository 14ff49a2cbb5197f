"""Cohere's `/v2/embed`, and its two `/rerank` routes, of which the first is Jina's too."""

import uuid
from collections.abc import Mapping
from typing import Any, ClassVar

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values
from modelpool.service.dialects.tasks import (
    ANYTHING,
    COUNT,
    EMBEDDERS,
    FLAG,
    LIST,
    TEXT,
    Check,
    TaskCall,
    best_first,
    one_of,
)

_FIELDS: dict[str, Check] = {
    "query": TEXT,
    "documents": LIST,
    "top_n": COUNT,
    "return_documents": FLAG,
    "max_tokens_per_doc": COUNT,
    "truncate": FLAG,
    "priority": ANYTHING,
    "rank_fields": (lambda value: value == ["text"], '["text"], since only that field is ranked'),
    "max_chunks_per_doc": (lambda value: value == 1, "1, since a long document is cut and not split"),
}
_PROMPT_NAMES = {
    "search_query": ("search_query", "query"),
    "search_document": ("search_document", "document", "passage", "corpus"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering"),
    "image": (),
}


class _CohereCall(TaskCall):
    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        return status, {"message": message, "error": message, "code": code}


class CohereEmbedCall(_CohereCall):
    tasks = (*EMBEDDERS, "image-embeddings")
    FIELDS: ClassVar[dict[str, Check]] = {
        "texts": LIST,
        "images": LIST,
        "input_type": one_of(*_PROMPT_NAMES),
        "embedding_types": (lambda value: value == ["float"], '["float"], since vectors are not quantised'),
        "output_dimension": COUNT,
        "truncate": one_of("none", "start", "end"),
        "priority": ANYTHING,
    }
    REQUIRED = ("input_type",)

    def inputs(self) -> Mapping[str, Any]:
        self.options = {**self.options, "prompt_names": _PROMPT_NAMES[self.fields["input_type"].lower()]}
        if cut := self.fields.get("truncate", "").lower():
            self.options |= {"truncate": cut != "none", "truncation_direction": "left" if cut == "start" else "right"}
        return {"text": self.fields.get("texts"), "image": self.fields.pop("images", None)}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        vectors = self.vectors(outputs, self.fields.get("output_dimension"), normalize=True)
        about = {"id": str(uuid.uuid4()), "meta": {"billed_units": {"input_tokens": self.tokens()}}}
        return {**about, "embeddings": {"float": vectors}, "texts": self.fields.get("texts", [])} | self.remarks()


class CohereV2Call(_CohereCall):
    tasks = ("rerank",)
    FIELDS = _FIELDS
    REQUIRED = ("query", "documents")
    _returns_documents = False

    def inputs(self) -> Mapping[str, Any]:
        self.pass_on("max_tokens_per_doc", "truncate")
        self.options = {**self.options, "activation": "sigmoid"}  # its clients take a relevance to be from 0 to 1
        return {"query": self.fields["query"], "text": [*map(_text_of, self.fields["documents"])]}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        scores = outputs["score"]
        results: list[dict[str, Any]] = [
            {"index": index, "relevance_score": scores[index]} for index in best_first(scores, self.fields.get("top_n"))
        ]
        for result in results if self.fields.get("return_documents", self._returns_documents) else ():
            given = self.fields["documents"][result["index"]]
            result["document"] = given if type(given) is dict else {"text": given}
        about = {"id": str(uuid.uuid4()), "model": model.name, "usage": {"total_tokens": self.tokens()}}
        return {**about, "results": results} | self.remarks()


class CohereV1Call(CohereV2Call):
    _returns_documents = True  # as Jina's clients expect, and Cohere's don't mind


def _text_of(document: Any) -> Any:
    if type(text := document.get("text") if type(document) is dict else document) is not str:
        raise InvalidInputError(f'a document must be a string or {{"text": ...}}, got {quote(document)}')
    return text
