"""Cohere's two `/rerank` routes, of which the first is Jina's too."""

import uuid
from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values
from modelpool.service.dialects.tasks import ANYTHING, COUNT, FLAG, LIST, TEXT, Check, TaskCall, best_first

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


class CohereV2Call(TaskCall):
    task: str | None = "rerank"
    FIELDS = _FIELDS
    REQUIRED = ("query", "documents")
    _returns_documents = False

    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        return status, {"message": message, "error": message, "code": code}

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
