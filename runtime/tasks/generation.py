"""Text generation: a language model continues a prompt, or answers messages in its own chat template."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, quote
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.engines.genai.protocol import GENERATOR, SAMPLING, TOKEN_IDS, graph_in
from modelpool.runtime.sources.pretrained import CONFIG, EXPORT_RECORD
from modelpool.runtime.tasks import sampling
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.json_schemas import checked_schema
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, Preprocessor, TaskDefinition
from modelpool.runtime.tasks.tokens import IDS, MAX_CHARACTERS

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Prompter(Preprocessor):
    stage = "tokenise"
    inputs = (
        TensorSpec("prompt", "string", (-1,), optional=True),
        TensorSpec("messages", "string", (-1,), kind="json", optional=True, is_for_all_rows=True),
        *sampling.INPUTS,
        TensorSpec("stop", "string", (-1,), optional=True, is_for_all_rows=True),
        TensorSpec("json_schema", "string", (), kind="json", optional=True, is_for_all_rows=True),
    )

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        from modelpool.runtime.tasks.chat_template import ChatTemplate
        from modelpool.runtime.tasks.tokenizer_files import open_tokenizer

        if SAMPLING not in forward.inputs_by_name:
            raise LoadError(
                "text is generated only from safetensors, or from the folder that `modelpool export` writes"
            )
        self._tokenizer, self._sampling = open_tokenizer(config).tokenizer, sampling.Sampling(config)
        self._template = None if config.chat_template is None else ChatTemplate(config)
        positions = config.model.get("max_position_embeddings") or config.model.get("n_positions")
        most = config.export.get("max_tokens") or positions
        self._context = config.decide("max_tokens", (config.export.get("max_tokens"), EXPORT_RECORD), (most, CONFIG))
        if self._context is None:
            raise LoadError("no file says how many tokens it takes; set max_tokens in its settings file")
        if most and self._context > most:
            raise LoadError(f"max_tokens is {self._context}, but the model can attend to only {most}")

    def example(self) -> Values:
        return {"prompt": np.array(["Once upon a time"], object), "max_tokens": np.array(min(16, self._context // 2))}

    def weight(self, row: Values) -> int:
        return len(row["prompt"][0]) if "prompt" in row and "json_schema" not in row else super().weight(row)

    def __call__(self, row: Values, options: Options) -> Prepared:
        from modelpool.runtime.tasks.completion import Completion

        if ("prompt" in row) == ("messages" in row):
            raise InvalidInputError('send either "prompt" or "messages"')
        fields, continues = self._sampling.for_the_engine(row), "prompt" in row
        ids = self._ids(row["prompt"][0] if continues else self._chat(row["messages"]), continues)
        room, asked = self._context - len(ids), int(row.get("max_tokens", 0))
        if room < max(1, asked):
            more = f"and {asked} more are asked for" if asked else "which leaves no room for an answer"
            raise InvalidInputError(
                f"the model's context is {self._context} tokens, but the prompt has {len(ids)}, {more}; shorten it"
            )
        stops = [*row.get("stop", ())]
        if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
            raise InvalidInputError(f'"stop" takes up to {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters')
        fields["max_new_tokens"] = most = asked or min(room, self._sampling.most_tokens or room)
        if "json_schema" in row:
            fields["json_schema"] = checked_schema(row["json_schema"])
        completion = Completion(self._tokenizer, ids, continues, most, self._sampling.last_ids, stops)
        completion.is_json = "json_schema" in row
        return Prepared([{IDS: np.array([ids], np.int64), SAMPLING: fields}], completion)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise TooLargeError(f"the prompt has {len(text)} characters, over the limit of {MAX_CHARACTERS}")
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if not ids:
            raise InvalidInputError("the prompt is empty, so there is nothing to continue")
        return ids

    def _chat(self, messages: Any) -> str:
        if self._template is None:
            raise InvalidInputError('the model has no chat template; send a "prompt", as /v1/completions does')
        if not isinstance(messages, list) or not messages:
            raise InvalidInputError('"messages" must be a list of at least one message')
        return self._template.render([*map(_message, messages, range(len(messages)))], add_generation_prompt=True)


def _message(given: Any, index: int) -> dict[str, str]:
    """A protocol that has only tensors sends each as its JSON text."""
    try:
        fields = {
            name: value
            for name, value in (json.loads(given) if type(given) is str else given).items()
            if value not in (None, [])
        }
    except (ValueError, AttributeError):
        raise InvalidInputError(f'message {index} must be an object with "role" and "content"') from None
    if others := fields.keys() - {"role", "content", "name"}:
        raise InvalidInputError(f"message {index}: {quote(min(others))} is not supported")
    if not isinstance(role := fields.get("role"), str) or role.lower() not in _ROLES:
        raise InvalidInputError(f"message {index}: its role must be one of {quote([*_ROLES])}, got {quote(role)}")
    parts = content if isinstance(content := fields.get("content"), list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidInputError(f'message {index}: its "content" must be text, got {quote(content)}')
    return fields | {"role": _ROLES[role.lower()], "content": "\n".join(map(str, texts))}


class Detokeniser(Postprocessor):
    stage = "detokenise"
    outputs = (TOKEN_IDS,)

    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values:
        for result in results:
            context.add(result)
        context.end()
        whole: Values = context.outputs()
        return whole


TASK = TaskDefinition(
    method="generate",
    recognise=lambda config: CONFIG if graph_in(config.folder) == GENERATOR else None,
    preprocessor=Prompter,
    postprocessor=lambda *_: Detokeniser(),
    check=sampling.Sampling,
)
