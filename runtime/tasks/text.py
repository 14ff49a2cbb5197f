"""Turns text into token ids, truncated to the model's length as its reference library truncates it."""

from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, quote, unknown
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, SENTENCE_CONFIGS, SENTENCE_MODEL_CONFIG, TOKENIZER_CONFIG
from modelpool.runtime.tasks.config import DEFAULT, TaskConfig
from modelpool.runtime.tasks.task import Options, Preprocessor

MAX_CHARACTERS = 1_000_000
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
_CHARACTERS_A_TOKEN = 6
_TOKENS_NEAR_A_CUT = 128  # cutting the characters might change the last tokens, so this many go unused
# These models' positions begin after the padding's id.
_TWO_POSITIONS_UNUSED = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 10**8  # transformers writes 1e30 for none
_EXAMPLES = {"query": "Where did the cat sit?", "text": "A cat sat on the mat."}


class TextProcessor(Preprocessor):
    stage = "tokenise"
    notes = ("tokens", "truncated")

    def __init__(
        self, config: TaskConfig, forward: MethodSpec, required: tuple[str, ...], optional: tuple[str, ...] = ()
    ) -> None:
        """`required` and `optional` name the task's text inputs: one, or the two of a pair."""
        from modelpool.runtime.tasks.tokenizer_files import open_tokenizer  # an image model needs no tokenizers

        if others := {spec.name for spec in forward.required_inputs} - {IDS, MASK, TYPES}:
            raise LoadError(f"the graph takes {quote(sorted(others))}, which a tokeniser doesn't give")
        self._names = names = required + optional
        self.inputs = tuple(TensorSpec(name, "string", (-1,), optional=name in optional) for name in names)
        self._example = {name: _EXAMPLES.get(name, _EXAMPLES["text"]) for name in required}
        self._dtypes = {spec.name: spec.numpy_dtype for spec in forward.required_inputs}
        tokenizer, self._side, self._gives_types = open_tokenizer(config)
        self._encode = partial(_encode, tokenizer)
        # A query comes again with each of its texts. Caching a bound method would make a reference cycle.
        self._encode_whole = lru_cache(2)(self._encode)
        self._layouts = {count: _layout(tokenizer, count) for count in range(1, len(names) + 1)}
        self._max_tokens = _max_tokens(config)
        if self._max_tokens <= max(map(len, self._layouts.values())):
            raise LoadError(f"max_tokens is {self._max_tokens}, which leaves no room beside the special tokens")
        self._truncate = config.decide("truncate", (True, DEFAULT))
        self._prompts = config.prompts
        default_prompt = self._prompts.get(config.sentence_model_config.get("default_prompt_name", ""))
        self._default_prompt = config.decide("prompt", (default_prompt or None, SENTENCE_MODEL_CONFIG)) or ""
        pad_id = config.model.get("pad_token_id") or 0
        fills = {IDS: pad_id, MASK: 0, TYPES: 0}
        self.padding = {name: fills[name] for name in self._dtypes} if MASK in self._dtypes else None

    def example(self) -> Values:
        return {name: np.array([text], object) for name, text in self._example.items()}

    def weight(self, row: Values) -> int:
        return sum(len(texts[0]) for texts in row.values())

    def __call__(self, row: Values, options: Options) -> Values:
        texts = {name: row[name][0] for name in self._names if name in row}
        for name, text in texts.items():
            if len(text) > MAX_CHARACTERS:
                raise TooLargeError(
                    f"input {quote(name)} has {len(text)} characters, over the limit of {MAX_CHARACTERS}"
                )
        first, *rest = texts.values()
        from_left = options.get("truncation_direction", self._side) == "left"
        parts = self._ids([self._prompt(options) + first, *rest], from_left)
        layout, whole = self._layouts[len(parts)], [*map(len, parts)]
        wanted = [*whole[:-1], min(whole[-1], options.get("max_tokens_per_doc") or whole[-1])]
        kept = _longest_first(wanted, self._max_tokens - len(layout) + len(parts))
        if kept != wanted and not options.get("truncate", self._truncate):
            raise InvalidInputError(
                f"the text is over the model's {self._max_tokens} tokens, and truncate is false; shorten it"
            )
        ids: list[int] = []
        types: list[int] = []
        for part, token, type_id in layout:
            start = whole[part] - kept[part] if part is not None and from_left else 0
            ids += [token] if part is None else parts[part][start : start + kept[part]]
            types += [type_id if self._gives_types else 0] * (len(ids) - len(types))
        if not ids:
            raise InvalidInputError("the text has no tokens")
        given = {IDS: ids, TYPES: types, MASK: [1] * len(ids)}
        inputs = {name: np.array([given[name]], dtype) for name, dtype in self._dtypes.items()}
        return inputs | {"tokens": np.array([len(ids)]), "truncated": np.array([kept != whole])}

    def _ids(self, texts: list[str], from_left: bool) -> list[list[int]]:
        """Each text's token ids. Only as much of a long text is tokenised as fills the model."""
        enough, parts = self._max_tokens + _TOKENS_NEAR_A_CUT, []
        for text in texts:
            size = enough * _CHARACTERS_A_TOKEN
            while len(ids := self._encode(text[-size:] if from_left else text[:size])) < enough and size < len(text):
                size *= 4
            parts.append(ids)
        if len(parts) == 2 and min(map(len, parts)) >= enough:  # the longer of the two gets an odd token
            return [*map(self._encode_whole, texts)]
        return parts

    def _prompt(self, options: Options) -> str:
        if (name := options.get("prompt_name")) is None:
            return self._default_prompt
        if name not in self._prompts:
            raise InvalidInputError(unknown("prompt_name", name, self._prompts))
        return str(self._prompts[name])


def _encode(tokenizer: Any, text: str) -> list[int]:
    # Only the batch calls release the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. The library's truncation is slow, as it builds every overflowing window."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _layout(tokenizer: Any, count: int) -> list[tuple[int | None, int, int]]:
    """Where one text, or two, go among the special tokens: a text's number or else None, the id, and the type id."""
    probe = tokenizer.encode(*["a"] * count)
    places = groupby(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True), lambda place: place[0])
    layout = [place for part, group in places for place in [*group][: None if part is None else 1]]
    if [part for part, _, _ in layout if part is not None] != list(range(count)):
        raise LoadError("tokenizer.json doesn't say where a text goes among its special tokens")
    return layout


def _max_tokens(config: TaskConfig) -> int:
    model, tokenizer_config = config.model, config.file(TOKENIZER_CONFIG)
    positions = model.get("max_position_embeddings", 0) - 2 * (model.get("model_type") in _TWO_POSITIONS_UNUSED)
    positions = positions if positions > 0 else _NO_LIMIT
    stated = tokenizer_config.get("model_max_length", tokenizer_config.get("max_len", _NO_LIMIT))
    most = config.decide(
        "max_tokens",
        (config.sentence_config.get("max_seq_length"), SENTENCE_CONFIGS[0]),
        (stated if stated <= positions and stated < _NO_LIMIT else None, TOKENIZER_CONFIG),
        (positions if positions < _NO_LIMIT else None, CONFIG),
    )
    if most is None:
        raise LoadError("no file says how many tokens it takes; set max_tokens in its settings file")
    if most > positions:
        raise LoadError(f"max_tokens is {most}, but {CONFIG} gives the model only {positions} positions")
    return int(most)
