"""What the dialects of other servers' task routes share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from modelpool.runtime.core.accuracy import unit
from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.core.values import conform_all
from modelpool.service.dialects.call import JSON_TYPE, Call, Reply, Target
from modelpool.service.dialects.options import set_from_query, set_option
from modelpool.service.formats.json_reader import JsonDocument, plain
from modelpool.service.formats.json_writer import dumps

Check = tuple[Callable[[Any], bool], str]
"""Whether a field's value is right, and what was expected."""

ANYTHING: Check = (lambda _: True, "")
TEXT: Check = (lambda value: type(value) is str, "a string")
FLAG: Check = (lambda value: type(value) is bool, "true or false")
COUNT: Check = (lambda value: type(value) is int and value > 0, "a whole number above 0")
LIST: Check = (lambda value: type(value) is list, "a list")
NUMBER: Check = (lambda value: type(value) in (int, float), "a number")
TEXTS: Check = (lambda value: type(value) is list and all(type(one) is str for one in value), "a list of strings")
OBJECT: Check = (lambda value: type(value) is dict, "an object")
EMBEDDERS = ("embeddings", "multimodal-embeddings")
_FOR_THE_OUTPUTS = ("activation", "normalize")


def one_of(*words: str) -> Check:
    return (lambda value: type(value) is str and value.lower() in words), f"one of {quote(words)}"


def checked(given: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Without the fields that are null."""
    fields = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if not checks[name][0](value):
            raise InvalidInputError(f"{quote(name)} must be {checks[name][1]}, got {quote(value)}")
    return fields


class TaskCall(Call):
    FIELDS: ClassVar[Mapping[str, Check]]
    REQUIRED: ClassVar[tuple[str, ...]]

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        self.model, self.version = target
        self.size, self._body = len(body), body
        if query:
            set_from_query(self, query, skip_unknown=True)  # Azure's clients add api-version

    def read_options(self) -> None:
        document, self._body = JsonDocument(self._body), b""
        nodes = document.fields(document.root, "the body", frozenset({"model", *self.FIELDS}))
        given = {name: plain(node) for name, node in nodes.items()}
        set_option(self, "model", given.pop("model", None) or None)
        self.fields = checked(given, self.FIELDS)
        if missing := [name for name in self.REQUIRED if name not in self.fields]:
            raise InvalidInputError(f"the body needs {quote(missing[0])}")

    def choose(self, model: ServableHandle) -> MethodSpec:
        info = model.info
        if info.task_method is None or (self.tasks and info.task not in self.tasks):
            has = f"its task is {quote(info.task)}" if info.task else info.task_refusal or "it has no task"
            has = "its handler doesn't keep a task's inputs and outputs" if info.handler and not info.task else has
            wanted = f"the task {quote(self.tasks[0])}" if self.tasks else "a task"
            raise InvalidInputError(f"this route needs {wanted}, and model {quote(model.name)} lacks it: {has}")
        self._info, self.outputs = info, None
        return info.task_method

    def read_inputs(self, method: MethodSpec) -> Values:
        inputs = conform_all(method, {name: value for name, value in self.inputs().items() if value is not None})
        if "after" in self._info.handler:  # it gets what it would at /predict
            self.options = {name: value for name, value in self.options.items() if name not in _FOR_THE_OUTPUTS}
        return inputs

    @abstractmethod
    def inputs(self) -> Mapping[str, Any]:
        """Also sets the task's options."""

    @abstractmethod
    def reply(self, model: ServableHandle, outputs: Values) -> Any: ...

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        return [JSON_TYPE], dumps(self.reply(model, outputs))

    def is_binary(self, output: str) -> bool:
        return False

    def pass_on(self, *names: str) -> None:
        """These fields are options of the task."""
        given = {name: self.fields[name] for name in names if name in self.fields}
        if "truncation_direction" in given:
            given["truncation_direction"] = given["truncation_direction"].lower()
        self.options = {**self.options, **given}

    def vectors(self, outputs: Values, dimensions: int | None, normalize: bool | None) -> Array:
        """A vector that is cut is normalised again, unless the caller says not to."""
        vectors = np.asarray(outputs["embedding"], np.float32)
        if dimensions and dimensions > vectors.shape[1]:
            raise InvalidInputError(f"{dimensions} dimensions are asked for, but the model gives {vectors.shape[1]}")
        vectors = vectors[:, :dimensions]
        return unit(vectors) if (dimensions if normalize is None else normalize) else vectors

    def tokens(self) -> int:
        return int(np.sum(self.notes.get("tokens", 0)))


def refuse_token_ids(texts: Any) -> Any:
    first = texts[0] if type(texts) is list and texts else texts
    if type(first) is int or (type(first) is list and first and type(first[0]) is int):
        raise InvalidInputError(
            "expected text, got token ids, which mean nothing to another model's vocabulary; "
            "in LangChain, pass check_embedding_ctx_length=False"
        )
    return texts


def best_first(scores: Any, most: int | None = None) -> list[int]:
    order: list[int] = np.argsort(-scores, stable=True)[:most].tolist()
    return order
