"""The one route that `InferenceClient` posts every task to. The model's task decides how a request is read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, unknown
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values
from modelpool.service.dialects.native import is_media
from modelpool.service.dialects.tasks import (
    ANYTHING,
    COUNT,
    FLAG,
    NUMBER,
    OBJECT,
    TEXT,
    TEXTS,
    Check,
    TaskCall,
    best_first,
    checked,
    one_of,
    refuse_token_ids,
)
from modelpool.service.dialects.tei import CUTTING, EMBEDDING

_LABELLING = {"top_k": COUNT, "function_to_apply": one_of("sigmoid", "softmax", "none"), **CUTTING}
_STRIDE: Check = (lambda value: type(value) is int and value >= 0, "a whole number")
_PARAMETERS: dict[str, Mapping[str, Check]] = {
    "token-classification": {"aggregation_strategy": one_of("simple"), "ignore_labels": TEXTS, "stride": _STRIDE},
    "question-answering": {"doc_stride": _STRIDE, "max_answer_len": COUNT, "top_k": (lambda value: value == 1, "1")},
    "zero-shot-classification": {
        "candidate_labels": TEXTS,
        "multi_label": FLAG,
        "hypothesis_template": TEXT,
        **_LABELLING,
    },
    "object-detection": {"threshold": NUMBER},
    "speech-to-text": {"return_timestamps": (lambda value: value is False, "false")},
    **dict.fromkeys(("embeddings", "image-embeddings", "multimodal-embeddings"), EMBEDDING),
}
_OPTIONS = ("normalize", "ignore_labels", "stride", "doc_stride", "max_answer_len", *CUTTING)
_INPUTS = {"candidate_labels": "labels", "hypothesis_template": "template"}
_INPUTS |= {name: name for name in ("multi_label", "threshold", "prompt_name")}
_LABELS_OF_AN_IMAGE = 5


class InferenceClientCall(TaskCall):
    FIELDS = EMBEDDING | {"inputs": ANYTHING, "parameters": OBJECT, "options": ANYTHING}
    REQUIRED = ("inputs",)

    def read_options(self) -> None:
        body = self._body
        try:
            super().read_options()
        except (InvalidInputError, TooLargeError):
            if not is_media(body):
                raise
            self.fields, self.is_raw = {"inputs": body}, True

    def inputs(self) -> Mapping[str, Any]:
        task, method = str(self._info.task), self._info.task_method
        if task == "rerank":
            raise InvalidInputError("a reranker answers at /rerank, /v2/rerank and /predict")
        if task == "text-generation":
            raise InvalidInputError("a language model answers at /v1/chat/completions, /v1/completions and /predict")
        known = _PARAMETERS.get(task, _LABELLING)
        given = {name: self.fields.pop(name) for name in EMBEDDING if name in self.fields}
        given |= self.fields.pop("parameters", {})
        if strange := [name for name, value in given.items() if name not in known and value is not None]:
            raise InvalidInputError(unknown("parameter", strange[0], known))
        self.fields |= checked(given, known)
        self.pass_on(*_OPTIONS)
        if activation := self.fields.get("function_to_apply"):
            self.options = {**self.options, "activation": activation.lower()}
        inputs = refuse_token_ids(self.fields.pop("inputs"))
        if type(inputs) is dict and "source_sentence" in inputs:
            raise InvalidInputError("sentence similarity is not supported; embed the texts, and compare the vectors")
        if type(inputs) is not dict:
            assert method is not None
            is_either = task == "multimodal-embeddings"
            named = {_INPUTS[name] for name in self.fields if name in _INPUTS}
            rest = replace(method, inputs=tuple(spec for spec in method.inputs if spec.name not in named))
            inputs = {("image" if self.is_raw else "text") if is_either else rest.only_input().name: inputs}
        self._is_one = not any(type(value) is list for value in inputs.values())
        return inputs | {own: self.fields[name] for name, own in _INPUTS.items() if name in self.fields}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        match self._info.task:
            case "token-classification":
                rows: list[Any] = [[_entity(**one) for one in row] for row in outputs["entities"]]
            case "object-detection":
                rows = [[one | {"box": _corners(one["box"])} for one in row] for row in outputs["objects"]]
            case "question-answering" | "speech-to-text":
                rows = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
            case _ if "embedding" in outputs:
                return self.vectors(outputs, self.fields.get("dimensions"), self.fields.get("normalize"))
            case task:
                rows = self._ranked(self.fields.get("candidate_labels") or model.info.labels, outputs["scores"])
                if task != "image-classification" and "candidate_labels" not in self.fields:
                    return rows  # the client reads a text's labels only from a nested list
        return rows[0] if self._is_one else rows

    def _ranked(self, labels: Any, scores: Any) -> list[Any]:
        if scores.shape[1] != len(labels) and len(scores):
            raise InvalidInputError(f"the model gives {scores.shape[1]} scores for {len(labels)} labels")
        most = self.fields.get("top_k", _LABELS_OF_AN_IMAGE if self._info.task == "image-classification" else None)
        return [[{"label": labels[at], "score": row[at]} for at in best_first(row, most)] for row in scores]


def _entity(label: str = "", text: str = "", **rest: Any) -> dict[str, Any]:
    return {"entity_group": label, "word": text, **rest}


def _corners(box: list[float]) -> dict[str, int]:
    return dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, box), strict=True))
