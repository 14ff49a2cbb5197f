"""OpenAI's `/v1/chat/completions` and `/v1/completions`."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.dialects.call import event
from modelpool.service.dialects.openai import OpenAICall, only
from modelpool.service.dialects.tasks import (
    ANYTHING,
    COUNT,
    FLAG,
    LIST,
    NUMBER,
    OBJECT,
    Check,
    checked,
    refuse_token_ids,
)

_WHOLE: Check = (lambda value: type(value) is int, "a whole number")
_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SAMPLING = dict.fromkeys(_NUMBERS, NUMBER) | {"top_k": _WHOLE, "seed": _WHOLE, "max_tokens": COUNT, "stop": ANYTHING}
_SHARED = _SAMPLING | {"stream": FLAG, "stream_options": OBJECT, "user": ANYTHING, "n": only(1), "logit_bias": only({})}
_STREAM_OPTIONS = {"include_usage": FLAG, "include_obfuscation": only(False)}
_UNSUPPORTED_IN_A_CHAT = {
    "logprobs": only(False),
    "top_logprobs": only(0),
    "store": only(False),
    "modalities": only(["text"]),
    "service_tier": only("auto", "default"),
    "parallel_tool_calls": only(False),
    **dict.fromkeys(("tools", "functions"), only([])),
    **dict.fromkeys(("tool_choice", "function_call"), only("none")),
    **dict.fromkeys(("audio", "metadata", "prediction", "reasoning_effort", "verbosity", "web_search_options"), only()),
}
_TOKENS_OF_A_COMPLETION = 16  # OpenAI's default


class _TextCall(OpenAICall):
    tasks = ("text-generation",)
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str
    """What its replies call themselves."""
    _last: Values | None = None

    def read_options(self) -> None:
        super().read_options()
        self.wants_events, options = self.fields.get("stream", False), self.fields.get("stream_options", {})
        if strange := options.keys() - _STREAM_OPTIONS.keys():
            raise InvalidInputError(unknown("stream option", min(strange), _STREAM_OPTIONS))
        self._streams_usage = checked(options, _STREAM_OPTIONS).get("include_usage")
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time())}

    def inputs(self) -> Mapping[str, Any]:
        inputs = {name: self.fields[name] for name in _SAMPLING if name in self.fields}
        return {name: value for name, value in inputs.items() if value != []}

    @abstractmethod
    def content(self, text: str) -> dict[str, Any]:
        """The part of a choice that holds its text."""

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        choices = self._choices(outputs["text"], outputs["finish_reason"])
        return self._head | {"object": self.WHOLE, "model": model.name, "choices": choices, "usage": _usage(outputs)}

    def write_event(self, model: ServableHandle, method: MethodSpec, result: Values) -> bytes:
        """The reason comes in a chunk of its own, as OpenAI's does."""
        self._head |= {"object": self.CHUNK, "model": model.name}
        events = b""
        for texts, reasons in ((result["text"], [""]), ([""], result["finish_reason"])):
            if len(texts) != 1:
                raise InvalidInputError(f"a stream takes one prompt, got {len(texts)}")
            if texts[0] or reasons[0]:
                events += event(self._head | {"choices": self._choices(texts, reasons)})
                self._last = result
        return events

    def write_last_event(self, trace_id: str | None) -> bytes:
        usage = (
            event(self._head | {"choices": [], "usage": _usage(self._last)})
            if self._streams_usage and self._last
            else b""
        )
        return usage + b"data: [DONE]\n\n"

    def _choices(self, texts: Any, reasons: Any) -> list[dict[str, Any]]:
        return [
            {"index": index, **self.content(text), "logprobs": None, "finish_reason": reason or None}
            for index, (text, reason) in enumerate(zip(texts, reasons, strict=True))
        ]


class ChatCall(_TextCall):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    FIELDS = (
        _SHARED | _UNSUPPORTED_IN_A_CHAT | {"messages": LIST, "max_completion_tokens": COUNT, "response_format": OBJECT}
    )
    REQUIRED = ("messages",)

    def inputs(self) -> Mapping[str, Any]:
        fields = self.fields
        if len(limits := {fields[name] for name in ("max_tokens", "max_completion_tokens") if name in fields}) > 1:
            raise InvalidInputError('"max_tokens" and "max_completion_tokens" differ; send one of them')
        own = {
            "messages": fields["messages"],
            "json_schema": _schema_in(fields.get("response_format", {"type": "text"})),
        }
        return {**super().inputs(), **own, "max_tokens": min(limits, default=None)}

    def content(self, text: str) -> dict[str, Any]:
        if not self.wants_events:
            return {"message": {"role": "assistant", "content": text}}
        return {"delta": ({"content": text} if text else {}) if self._last else {"role": "assistant", "content": text}}


class CompletionCall(_TextCall):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"
    FIELDS = _SHARED | {
        "prompt": ANYTHING,
        "best_of": only(1),
        "echo": only(False),
        "logprobs": only(),
        "suffix": only(""),
    }
    REQUIRED = ("prompt",)

    def inputs(self) -> Mapping[str, Any]:
        if (prompts := refuse_token_ids(self.fields["prompt"])) == []:
            raise InvalidInputError('"prompt" is an empty list; send at least one text')
        return {"max_tokens": _TOKENS_OF_A_COMPLETION, **super().inputs(), "prompt": prompts}

    def content(self, text: str) -> dict[str, Any]:
        return {"text": text}


def _usage(outputs: Values) -> dict[str, int]:
    counts = {name: int(sum(outputs[name])) for name in ("prompt_tokens", "completion_tokens")}
    return counts | {"total_tokens": sum(counts.values())}


def _schema_in(response_format: dict[str, Any]) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InvalidInputError(
        f'"response_format" must be of type text, json_object, or json_schema with a schema: {quote(response_format)}'
    )
