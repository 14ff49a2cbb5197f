"""Prepares the texts of an embedder or a reranker that sentence-transformers puts in a chat template."""

from itertools import takewhile
from typing import Any

from modelpool.runtime.core.errors import InvalidInputError, LoadError
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.sources.pretrained import sentence_config_in
from modelpool.runtime.tasks.config import TaskConfig, unsupported
from modelpool.runtime.tasks.task import Options
from modelpool.runtime.tasks.text import TextProcessor

_ROLES = {1: ("user",), 2: ("query", "document")}
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_OTHER_CUTS = ("truncation", "max_length", "padding", "restore_suffix")


def sentence_processor(
    config: TaskConfig, forward: MethodSpec, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> TextProcessor:
    """With modules.json the library's config says whether a template is used. Without it, any template is."""
    stated = (config.sentence_config.get("modality_config") or {}).get("message")
    if stated is None and (config.modules or config.chat_template is None):
        return TextProcessor(config, forward, required, optional)
    return MessageProcessor(config, forward, required, optional, (stated or {}).get("format"))


class MessageProcessor(TextProcessor):
    def __init__(
        self,
        config: TaskConfig,
        forward: MethodSpec,
        required: tuple[str, ...],
        optional: tuple[str, ...],
        content_format: str | None,
    ) -> None:
        from modelpool.runtime.tasks.chat_template import ChatTemplate

        super().__init__(config, forward, required, optional, is_plain=True)
        variables = (config.sentence_config.get("processing_kwargs") or {}).get("chat_template") or {}
        if others := [name for name in _OTHER_CUTS if name in variables]:
            raise unsupported("the setting", others[0], sentence_config_in(config.folder))
        self._template, self._variables = ChatTemplate(config), variables
        reads_parts = any(sign in str(config.chat_template) for sign in _SIGNS_OF_PARTS)
        self._has_parts = content_format == "structured" if content_format else reads_parts
        marks = [f"marker of the {name}" for name in required]
        if not all(mark in self._text("", marks) for mark in marks):
            raise LoadError(f"its chat template leaves out a message of the roles {', '.join(_ROLES[len(marks)])}")

    def _run(self, prompt: str, texts: list[str], options: Options) -> tuple[Values, bool]:
        if "max_tokens_per_doc" in options or options.get("truncation_direction", "right") != "right":
            raise InvalidInputError("a text in a chat template is cut only at the model's length, and at its end")
        tokeniser = self._tokeniser
        from_left, most = tokeniser.side == "left", tokeniser.max_tokens
        ids = tokeniser.enough_ids(self._text(prompt, texts), from_left)
        if is_cut := len(ids) > most:
            if not options.get("truncate", self._truncate):
                raise tokeniser.too_long()
            ending = self._ending(prompt, len(texts))
            ids = (ids if from_left else ids[: max(0, most - len(ending))] + ending)[-most:]
        return tokeniser.inputs(ids), is_cut

    def _text(self, prompt: str, texts: list[str]) -> str:
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}
            for role, text in [*[("system", prompt)] * bool(prompt), *zip(_ROLES[len(texts)], texts, strict=True)]
        ]
        return self._template.render(messages, **self._variables)

    def _ending(self, prompt: str, count: int) -> list[int]:
        """The template's last tokens, which a cut must keep: the answer is read from them."""
        one, other = (self._tokeniser.ids(self._text(prompt, [filler] * count)) for filler in ("0", "1 2 3 4"))
        shared = [*takewhile(lambda pair: pair[0] == pair[1], zip(one[::-1], other[::-1], strict=False))]
        return one[len(one) - len(shared) :]
