"""text-embeddings-inference's `/embed` and `/rerank`, and the one route that `InferenceClient` posts every task to."""

from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, unknown
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.dialects.call import Reply
from modelpool.service.dialects.native import is_image
from modelpool.service.dialects.tasks import (
    ANYTHING,
    COUNT,
    FLAG,
    LIST,
    TEXT,
    Check,
    TaskCall,
    best_first,
    checked,
    one_of,
    refuse_token_ids,
)

_CUTTING = {"truncate": FLAG, "truncation_direction": one_of("left", "right")}
_EMBEDDING = {"normalize": FLAG, "prompt_name": TEXT, "dimensions": COUNT, **_CUTTING}
_LABELLING = {"top_k": COUNT, "function_to_apply": one_of("sigmoid", "softmax", "none")}
_OBJECT: Check = (lambda value: type(value) is dict, "an object")
_ERROR_TYPES = {400: "validation", 413: "validation", 429: "overloaded", 503: "unhealthy"}
_LABELS_OF_AN_IMAGE = 5


class _TeiCall(TaskCall):
    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        body = {"error": message, "error_type": _ERROR_TYPES.get(status, "backend"), "code": code}
        return 422 if status == 400 else status, body


class EmbedCall(_TeiCall):
    task: str | None = "embeddings"
    FIELDS = _EMBEDDING | {"inputs": ANYTHING}
    REQUIRED = ("inputs",)

    def inputs(self) -> Mapping[str, Any]:
        self.fields.setdefault("normalize", True)
        self.pass_on(*_EMBEDDING)
        return {"text": refuse_token_ids(self.fields.pop("inputs"))}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        return outputs["embedding"]


class RerankCall(_TeiCall):
    task: str | None = "rerank"
    FIELDS = _CUTTING | {"query": TEXT, "texts": LIST, "raw_scores": FLAG, "return_text": FLAG}
    REQUIRED = ("query", "texts")

    def inputs(self) -> Mapping[str, Any]:
        self.pass_on(*_CUTTING)
        self.options = {**self.options, "activation": "none" if self.fields.get("raw_scores") else "sigmoid"}
        return {"query": self.fields["query"], "text": self.fields["texts"]}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        scores, texts, with_text = outputs["score"], self.fields["texts"], self.fields.get("return_text")
        return [
            {"index": index, "score": scores[index]} | ({"text": texts[index]} if with_text else {})
            for index in best_first(scores)
        ]


class InferenceClientCall(TaskCall):
    """The request names no task, so the model's decides how it is read."""

    FIELDS = _EMBEDDING | {"inputs": ANYTHING, "parameters": _OBJECT, "options": ANYTHING}
    REQUIRED = ("inputs",)

    def read_options(self) -> None:
        body = self._body
        try:
            super().read_options()
        except (InvalidInputError, TooLargeError):
            if not is_image(body):
                raise
            self.fields, self.is_raw = {"inputs": body}, True

    def read_inputs(self, method: MethodSpec) -> Values:
        self._method = method
        return super().read_inputs(method)

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        self._method = method  # a canary's labels may not be the default's
        return super().write_reply(model, method, outputs, trace_id)

    def inputs(self) -> Mapping[str, Any]:
        if self.task == "rerank":
            raise InvalidInputError("a reranker answers at /rerank, /v2/rerank and /predict")
        known = (_EMBEDDING if self._method.name == "embed" else _LABELLING) | _CUTTING
        given = {name: self.fields.pop(name) for name in _EMBEDDING if name in self.fields}
        given |= self.fields.pop("parameters", {})
        if strange := [name for name, value in given.items() if name not in known and value is not None]:
            raise InvalidInputError(unknown("parameter", strange[0], known))
        self.fields |= checked(given, known)
        self.pass_on(*_EMBEDDING)
        if activation := self.fields.get("function_to_apply"):
            self.options = {**self.options, "activation": activation.lower()}
        inputs = refuse_token_ids(self.fields.pop("inputs"))
        if type(inputs) is dict and "source_sentence" in inputs:
            raise InvalidInputError("sentence similarity is not supported; embed the texts, and compare the vectors")
        self._is_one_image = self.task == "image-classification" and type(inputs) is not list
        return inputs if type(inputs) is dict else {self._method.only_input().name: inputs}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        if "embedding" in outputs:
            return outputs["embedding"]
        labels = self._method.output("scores").classes or ()
        most = self.fields.get("top_k", _LABELS_OF_AN_IMAGE if self.task == "image-classification" else None)
        rows = [[{"label": labels[at], "score": row[at]} for at in best_first(row, most)] for row in outputs["scores"]]
        return rows[0] if self._is_one_image else rows
