"""Turns texts into token ids, and those into a graph's inputs."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, quote
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, EXPORT_RECORD, SENTENCE_CONFIGS, TOKENIZER_CONFIG
from modelpool.runtime.tasks.config import TaskConfig

MAX_CHARACTERS = 1_000_000
IDS, MASK, TYPES = "input_ids", "attention_mask", "token_type_ids"
POOLED = "pooling_mask"
"""An input of a whole graph whose pooling leaves out the prompt."""
_CHARACTERS_A_TOKEN = 6
_TOKENS_NEAR_A_CUT = 128  # cutting the characters might change the last tokens, so this many go unused
# These models' positions begin after the padding's id.
_TWO_POSITIONS_UNUSED = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 10**8  # transformers writes 1e30 for none


class Tokeniser:
    """Any thread may call it."""

    def __init__(self, config: TaskConfig, forward: MethodSpec, texts: int, is_plain: bool = False) -> None:
        """A run holds up to this many `texts`. If it `is_plain`, no special tokens are put around them."""
        from modelpool.runtime.tasks.tokenizer_files import open_tokenizer  # an image model needs no tokenizers

        if others := {spec.name for spec in forward.required_inputs} - {IDS, MASK, TYPES, POOLED}:
            raise LoadError(f"the graph takes {quote(sorted(others))}, which a tokeniser doesn't give")
        self._dtypes = {spec.name: spec.numpy_dtype for spec in forward.required_inputs}
        self.library, self.side, self._gives_types = open_tokenizer(config)
        self._layouts = {count: _layout(self.library, count, not is_plain) for count in range(1, texts + 1)}
        self.max_tokens = _max_tokens(config)
        if self.max_tokens <= max(map(len, self._layouts.values())):
            raise LoadError(f"max_tokens is {self.max_tokens}, which leaves no room beside the special tokens")
        fills = {IDS: config.model.get("pad_token_id") or 0}
        self.padding = {name: fills.get(name, 0) for name in self._dtypes} if MASK in self._dtypes else None

    def room(self, texts: int) -> int:
        """The tokens that a run holds beside the special ones."""
        return self.max_tokens - len(self._layouts[texts]) + texts

    def ids(self, text: str) -> list[int]:
        # Only the batch calls release the GIL.
        ids: list[int] = self.library.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    @property
    def enough(self) -> int:
        return self.max_tokens + _TOKENS_NEAR_A_CUT

    def enough_ids(self, text: str, from_left: bool = False) -> list[int]:
        """Only as much of a long text is tokenised as fills the model."""
        size = self.enough * _CHARACTERS_A_TOKEN
        while len(ids := self.ids(text[-size:] if from_left else text[:size])) < self.enough and size < len(text):
            size *= 4
        return ids

    def ids_and_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Each token's start and end count characters."""
        (encoding,) = self.library.encode_batch([text], add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def inputs(self, *parts: Sequence[int], unpooled: int = 0) -> Values:
        """One run of one text's ids, or of a pair's."""
        ids: list[int] = []
        types: list[int] = []
        for part, token, type_id in self._layouts[len(parts)]:
            ids += [token] if part is None else parts[part]
            types += [type_id if self._gives_types else 0] * (len(ids) - len(types))
        mask = [1] * len(ids)
        given = {IDS: ids, TYPES: types, MASK: mask, POOLED: ([0] * unpooled + mask)[: len(ids)]}
        return {name: np.array([given[name]], dtype) for name, dtype in self._dtypes.items()}

    def start_of_last(self, *earlier: Sequence[int]) -> int:
        """Where in a run the text that follows these begins."""
        parts = [part for part, _, _ in self._layouts[len(earlier) + 1]]
        return parts.index(len(earlier)) + sum(len(ids) - 1 for ids in earlier)

    def too_long(self) -> InvalidInputError:
        return InvalidInputError(
            f"the text is over the model's {self.max_tokens} tokens, and truncate is false; shorten it"
        )


def text_in(row: Values, name: str) -> str:
    if len(text := str(row[name][0])) > MAX_CHARACTERS:
        raise TooLargeError(f"input {quote(name)} has {len(text)} characters, over the limit of {MAX_CHARACTERS}")
    return text


def token_notes(runs: Sequence[Values], truncated: bool = False) -> Values:
    return {"tokens": np.array([sum(run[IDS].shape[1] for run in runs)]), "truncated": np.array([truncated])}


def _layout(tokenizer: Any, count: int, has_special_tokens: bool) -> list[tuple[int | None, int, int]]:
    """Where one text, or two, go among the special tokens: a text's number or else None, the id, and the type id."""
    if not has_special_tokens:
        return [(part, 0, 0) for part in range(count)]
    probe = tokenizer.encode(*["a"] * count)
    places = groupby(zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True), lambda place: place[0])
    layout = [place for part, group in places for place in [*group][: None if part is None else 1]]
    if [part for part, _, _ in layout if part is not None] != list(range(count)):
        raise LoadError("tokenizer.json doesn't say where a text goes among its special tokens")
    return layout


def _max_tokens(config: TaskConfig) -> int:
    model, tokenizer_config = config.model.get("text_config") or config.model, config.file(TOKENIZER_CONFIG)
    positions = model.get("max_position_embeddings", 0) - 2 * (model.get("model_type") in _TWO_POSITIONS_UNUSED)
    positions = positions if positions > 0 else _NO_LIMIT
    stated = tokenizer_config.get("model_max_length", tokenizer_config.get("max_len", _NO_LIMIT))
    most = config.decide(
        "max_tokens",
        (config.sentence_config.get("max_seq_length"), SENTENCE_CONFIGS[0]),
        (config.export.get("max_tokens"), EXPORT_RECORD),
        (stated if stated <= positions and stated < _NO_LIMIT else None, TOKENIZER_CONFIG),
        (positions if positions < _NO_LIMIT else None, CONFIG),
    )
    if most is None:
        raise LoadError("no file says how many tokens it takes; set max_tokens in its settings file")
    if most > positions:
        raise LoadError(f"max_tokens is {most}, but {CONFIG} gives the model only {positions} positions")
    return int(most)
