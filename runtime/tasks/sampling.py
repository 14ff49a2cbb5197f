"""How the next token is chosen: a request's own values, over the model's generation config."""

import secrets
from collections.abc import Callable
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.specs import TensorSpec, Values
from modelpool.runtime.sources.pretrained import GENERATION_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, unsupported

_PENALTY = "float64", lambda value: -2 <= value <= 2, "from -2 to 2"
# Each input's type, whether a value is right, and what was expected.
_RULES: dict[str, tuple[str, Callable[[Any], bool], str]] = {
    "max_tokens": ("int64", lambda value: value > 0, "1 or more"),
    "temperature": ("float64", lambda value: 0 <= value <= 100, "from 0 to 100"),
    "top_p": ("float64", lambda value: 0 <= value <= 1, "from 0 to 1"),
    "top_k": ("int64", lambda value: value >= 0, "1 or more, or 0 for all"),
    "min_p": ("float64", lambda value: 0 <= value < 1, "0 or more, and under 1"),
    "seed": ("int64", lambda _: True, ""),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": ("float64", lambda value: 0 < value <= 100, "over 0, and up to 100"),
}
INPUTS = tuple(TensorSpec(name, dtype, (), optional=True) for name, (dtype, _, _) in _RULES.items())
_FROM_THE_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NEUTRAL = dict.fromkeys(("num_beams", "typical_p", "num_return_sequences", "guidance_scale"), 1)
_NEUTRAL |= dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0)
_NEUTRAL |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "bad_words_ids", "suppress_tokens", "sequence_bias"), 0)
_NEUTRAL |= dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings"), 0)
_COLDEST = 1e-4  # below it the logits would overflow, and the choice is the likeliest token anyway


class Sampling:
    def __init__(self, config: TaskConfig) -> None:
        stated = config.file(GENERATION_CONFIG)
        for name, neutral in _NEUTRAL.items():
            if stated.get(name) not in (None, neutral, []):
                raise unsupported("the setting", {name: stated[name]}, GENERATION_CONFIG)
        self._defaults = {name: stated[name] for name in _FROM_THE_CONFIG if stated.get(name) is not None}
        self._samples = bool(stated.get("do_sample"))
        self.most_tokens: int | None = stated.get("max_new_tokens")
        last = stated.get("eos_token_id", config.model.get("eos_token_id"))
        self.last_ids: list[int] = last if isinstance(last, list) else [] if last is None else [last]
        config.decide("sampling", ({"do_sample": self._samples, **self._defaults}, GENERATION_CONFIG))

    def for_the_engine(self, row: Values) -> dict[str, Any]:
        """Without the number of tokens."""
        given = {name: row[name].item() for name in _RULES if name in row}
        for name, value in given.items():
            if not _RULES[name][1](value):
                raise InvalidInputError(f"{quote(name)} must be {_RULES[name][2]}, got {quote(value)}")
        chosen = self._defaults | given
        asks_for_a_sample = (
            self._samples
            or "temperature" in given
            or any(given.get(name, neutral) != neutral for name, neutral in (("top_p", 1), ("top_k", 0), ("min_p", 0)))
        )
        fields = {name: value for name, value in chosen.items() if name.endswith("_penalty")}
        if asks_for_a_sample and chosen.get("temperature", 1) >= _COLDEST and chosen.get("top_p") != 0:
            fields |= {name: chosen[name] for name in ("temperature", "top_p", "top_k", "min_p") if chosen.get(name)}
            fields |= {"do_sample": True, "rng_seed": chosen.get("seed", secrets.randbits(32)) % 2**32}
        return fields | {"stop_token_ids": self.last_ids}
