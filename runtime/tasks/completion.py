"""Turns generated tokens into text as they come."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import EngineError
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.genai.protocol import TOKEN_IDS
from modelpool.runtime.tasks.task import GrowingAnswer


class Completion(GrowingAnswer):
    """It holds back half a character, and text that may be the start of a stop string."""

    is_json = False
    """Whether a text that the model ends must be JSON."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        continues: bool,
        most: int,
        last_ids: Collection[int],
        stops: Sequence[str],
    ) -> None:
        """If it `continues` the prompt's own text, its first token keeps the space before it."""
        self._tokenizer, self._most, self._last_ids, self._stops = tokenizer, most, last_ids, stops
        self._before = prompt if continues else []
        """The tokens of the last piece, on which the next one's spacing depends."""
        self._prompt_tokens, self._tokens = len(prompt), 0
        self._undecoded: list[int] = []
        self._text, self._sent, self._reason = "", 0, ""

    def add(self, result: Values) -> None:
        for token in np.ravel(result[TOKEN_IDS]).tolist():
            if self.is_whole:
                return
            self._tokens += 1
            if token in self._last_ids:
                self._end("stop")
                continue
            self._undecoded.append(token)
            if (piece := self._piece()) and not piece.endswith("\ufffd"):
                self._before, self._undecoded = self._undecoded, []
                self._extend(piece)

    def end(self) -> None:
        self._end("length" if self._tokens >= self._most else "stop")

    def news(self) -> Values | None:
        start, self._sent = self._sent, len(self._text) - (0 if self.is_whole else self._held_back())
        return self.outputs(start, self._sent) if self._sent > start or self.is_whole else None

    def outputs(self, start: int = 0, end: int | None = None) -> Values:
        texts = {"text": self._text[start:end], "finish_reason": self._reason}
        counts = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return {name: np.array([one], object if name in texts else np.int64) for name, one in (texts | counts).items()}

    def _end(self, reason: str) -> None:
        if not self.is_whole:
            self._extend(self._piece())
            if self.is_json and reason == "stop" and not self.is_whole:
                _check_json(self._text)
            self._reason, self.is_whole = self._reason or reason, True

    def _piece(self) -> str:
        """The library's own DecodeStream raises if a stray byte spoils the characters before it."""
        before, both = (self._tokenizer.decode(ids) for ids in (self._before, self._before + self._undecoded))
        return str(both[len(before) :] if both.startswith(before) else self._tokenizer.decode(self._undecoded))

    def _extend(self, piece: str) -> None:
        before, self._text = len(self._text), self._text + piece
        places = (self._text.find(stop, max(0, before - len(stop) + 1)) for stop in self._stops)
        if (place := min((place for place in places if place >= 0), default=None)) is not None:
            self._text, self._reason, self.is_whole = self._text[:place], "stop", True

    def _held_back(self) -> int:
        unsent = self._text[self._sent :]
        starts = (unsent[at:] for at in range(len(unsent)))
        return next((len(start) for start in starts if any(stop.startswith(start) for stop in self._stops)), 0)


def _check_json(text: str) -> None:
    try:
        json.loads(text)
    except ValueError:
        raise EngineError("the engine didn't hold the answer to its JSON Schema; try a simpler schema") from None
