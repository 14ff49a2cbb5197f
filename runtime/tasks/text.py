"""Prepares a text or a pair for one run, with its prompt, and truncated as its reference library truncates it."""

from functools import lru_cache

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, unknown
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import SENTENCE_MODEL_CONFIG
from modelpool.runtime.tasks.config import DEFAULT, TaskConfig
from modelpool.runtime.tasks.task import Options, Prepared, Preprocessor
from modelpool.runtime.tasks.tokens import IDS, POOLED, Tokeniser, text_in, token_notes

PROMPT_NAME = "prompt_name"
_EXAMPLES = dict.fromkeys(("query", "question"), "Where did the cat sit?") | {"text": "A cat sat on the mat."}


class TextInputs(Preprocessor):
    """What the preprocessors of all text tasks share."""

    stage = "tokenise"
    notes = ("tokens", "truncated")

    def __init__(self, tokeniser: Tokeniser, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
        self._tokeniser, self.padding = tokeniser, tokeniser.padding
        self.inputs = tuple(
            TensorSpec(name, "string", (-1,), optional=name in optional) for name in required + optional
        )

    def example(self) -> Values:
        required = (spec.name for spec in self.inputs if not spec.optional)
        return {name: np.array([_EXAMPLES.get(name, _EXAMPLES["text"])], object) for name in required}

    def weight(self, row: Values) -> int:
        return sum(len(texts[0]) for texts in row.values())


class TextProcessor(TextInputs):
    def __init__(
        self,
        config: TaskConfig,
        forward: MethodSpec,
        required: tuple[str, ...],
        optional: tuple[str, ...] = (),
        is_plain: bool = False,
    ) -> None:
        """`required` and `optional` name the task's inputs: one text or the two of a pair, and `prompt_name`."""
        self._names = [name for name in required + optional if name != PROMPT_NAME]
        self._is_static = "StaticEmbedding" in config.modules
        tokeniser = Tokeniser(config, forward, len(self._names), is_plain or self._is_static)
        super().__init__(tokeniser, required, optional)
        self._whole_ids = lru_cache(2)(tokeniser.ids)  # a query comes again with each of its texts
        self._truncate = config.decide("truncate", (True, DEFAULT))
        self._prompts, self._pools_no_prompt = config.prompts, POOLED in forward.inputs_by_name
        default_prompt = self._prompts.get(config.sentence_model_config.get("default_prompt_name", ""))
        self._default_prompt = config.decide("prompt", (default_prompt or None, SENTENCE_MODEL_CONFIG)) or ""

    def __call__(self, row: Values, options: Options) -> Prepared:
        texts = [text_in(row, name) for name in self._names if name in row]
        run, is_cut = self._run(self._prompt(row, options), texts, options)
        if not run[IDS].size and not self._is_static:
            raise InvalidInputError("the text has no tokens")
        return Prepared([run], None, token_notes([run], is_cut))

    def _run(self, prompt: str, texts: list[str], options: Options) -> tuple[Values, bool]:
        """The model's inputs, and whether a text was cut."""
        tokeniser, texts = self._tokeniser, [prompt + texts[0], *texts[1:]]
        from_left = options.get("truncation_direction", tokeniser.side) == "left"
        parts = [tokeniser.enough_ids(text, from_left) for text in texts]
        if len(parts) == 2 and min(map(len, parts)) >= tokeniser.enough:  # the longer of the two gets an odd token
            parts = [*map(self._whole_ids, texts)]
        whole = [*map(len, parts)]
        wanted = [*whole[:-1], min(whole[-1], options.get("max_tokens_per_doc") or whole[-1])]
        kept = _longest_first(wanted, tokeniser.room(len(parts)))
        if kept != wanted and not options.get("truncate", self._truncate):
            raise tokeniser.too_long()
        cut = [ids[len(ids) - count :] if from_left else ids[:count] for ids, count in zip(parts, kept, strict=True)]
        unpooled = tokeniser.start_of_last() + len(tokeniser.ids(prompt)) if prompt and self._pools_no_prompt else 0
        return tokeniser.inputs(*cut, unpooled=unpooled), kept != whole

    def _prompt(self, row: Values, options: Options) -> str:
        """The option `prompt_names` lists those that would do, since Cohere's `input_type` names no model's own."""
        if PROMPT_NAME not in row:
            found = [str(self._prompts[name]) for name in options.get("prompt_names", ()) if name in self._prompts]
            return max(found, key=bool, default=self._default_prompt)
        if (name := row[PROMPT_NAME][0]) not in self._prompts:
            raise InvalidInputError(unknown(PROMPT_NAME, name, self._prompts))
        return str(self._prompts[name])


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. The library's truncation is slow, as it builds every overflowing window."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
