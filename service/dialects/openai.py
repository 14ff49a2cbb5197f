"""OpenAI's `/v1/embeddings`, and what its routes share."""

import base64
from collections.abc import Mapping
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values
from modelpool.service.dialects.tasks import ANYTHING, COUNT, EMBEDDERS, FLAG, Check, TaskCall, one_of, refuse_token_ids

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FIELDS = {"input": ANYTHING, "encoding_format": one_of("float", "base64"), "dimensions": COUNT, "user": ANYTHING}


def only(*values: Any) -> Check:
    """For a parameter that is not implemented. Clients send such ones with values that change nothing."""
    return (
        lambda value: value in values
    ), f"left out{f' or {quote(values[0])}' if values else ''}, since it is not supported"


class OpenAICall(TaskCall):
    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


class EmbeddingsCall(OpenAICall):
    tasks = EMBEDDERS
    FIELDS = _FIELDS | {"truncate": FLAG}
    REQUIRED = ("input",)

    def inputs(self) -> Mapping[str, Any]:
        self.pass_on("truncate")
        if (texts := self.fields.pop("input")) == []:
            raise InvalidInputError('"input" is an empty list; send at least one text')
        return {"text": refuse_token_ids(texts)}

    def is_binary(self, output: str) -> bool:
        return bool(self.fields.get("encoding_format", "").lower() == "base64")

    def reply(self, model: ServableHandle, outputs: Values) -> Any:
        # Its clients take a dot product to be a cosine.
        vectors: Any = self.vectors(outputs, self.fields.get("dimensions"), normalize=True)
        if self.is_binary("embedding"):
            vectors = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self.tokens())
        return {"object": "list", "model": model.name, "data": data, "usage": usage} | self.remarks()
