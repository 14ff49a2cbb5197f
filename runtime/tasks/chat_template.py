"""Renders messages with a model's own Jinja template, in a sandbox, as transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelpool.runtime.core.errors import InvalidInputError, LoadError
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.tokenizer_files import special_tokens_by_role


class ChatTemplate:
    def __init__(self, config: TaskConfig) -> None:
        if (source := config.chat_template) is None:
            raise LoadError("it has no chat template")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        # This tag only marks the tokens to train on.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateError as error:
            raise LoadError(f"its chat template can't be read: {error}") from error
        self._variables: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
        self._variables |= special_tokens_by_role(config)

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        try:
            return self._template.render(self._variables | variables | {"messages": messages})
        except (jinja2.TemplateError, TypeError) as error:
            raise InvalidInputError(f"the model's chat template refuses the messages: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
