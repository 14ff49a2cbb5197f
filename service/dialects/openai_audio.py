"""OpenAI's `/v1/audio/transcriptions`, which takes a form."""

import io
import math
from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, missing_extra, quote, unknown
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.dialects.call import Reply, Target
from modelpool.service.dialects.openai import OpenAICall, only
from modelpool.service.dialects.options import set_option
from modelpool.service.dialects.tasks import ANYTHING, TEXT, checked, one_of

_MOST_PARTS = 64


class TranscriptionCall(OpenAICall):
    tasks = ("speech-to-text",)
    FIELDS = {  # noqa: RUF012 - the base class says that it is a class variable
        "file": ANYTHING,
        "model": TEXT,
        "language": TEXT,
        "response_format": one_of("json", "text"),
        "temperature": only("0", "0.0"),
        "stream": only("false"),
        **dict.fromkeys(("prompt", "timestamp_granularities[]", "include[]", "chunking_strategy"), only()),
    }

    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None:
        super().__init__(target, query, headers, body)
        self._media_type = headers.get(b"content-type", b"")

    def read_options(self) -> None:
        parts, self._body = _read_form(self._media_type, self._body), b""
        if strange := parts.keys() - self.FIELDS.keys():
            raise InvalidInputError(f"the form has an {unknown('field', min(strange), self.FIELDS)}")
        if "file" not in parts:
            raise InvalidInputError('the form needs "file"')
        texts = {name: part.decode(errors="replace") or None for name, part in parts.items() if name != "file"}
        self.fields = checked(texts, self.FIELDS) | {"file": parts["file"]}
        set_option(self, "model", self.fields.get("model"))

    def inputs(self) -> Mapping[str, Any]:
        return {"audio": self.fields.pop("file"), "language": self.fields.get("language")}

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        return {"text": outputs["text"][0]}

    def write_reply(self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None) -> Reply:
        if self.fields.get("response_format", "").lower() != "text":
            return super().write_reply(model, method, outputs, trace_id)
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"x-content-type-options", b"nosniff")]
        return headers, f"{outputs['text'][0]}\n".encode()


def _read_form(media_type: bytes, body: bytes) -> dict[str, bytes]:
    try:
        from python_multipart import create_form_parser
    except ImportError:
        raise InvalidInputError(f"this route {missing_extra('audio')}") from None
    if not media_type.lower().startswith(b"multipart/form-data"):
        raise InvalidInputError("the body must be a form, as curl -F file=@call.wav sends it")
    parts: dict[str, bytes] = {}

    def take(part: Any) -> None:
        if (name := part.field_name.decode(errors="replace")) in parts or len(parts) >= _MOST_PARTS:
            raise InvalidInputError(f"the form has {quote(name)} twice, or has over {_MOST_PARTS} fields")
        file: io.BytesIO | None = getattr(part, "file_object", None)
        parts[name] = part.value or b"" if file is None else file.getvalue()

    try:
        parser = create_form_parser({"Content-Type": media_type}, take, take, {"MAX_MEMORY_FILE_SIZE": math.inf})
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise InvalidInputError(f"the form can't be read: {error}") from error
    return parts
