"""Reads a model's config files, and records which file each of the task's settings came from."""

from functools import cached_property
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.sources.pretrained import (
    CHAT_TEMPLATE,
    CONFIG,
    EXPORT_RECORD,
    SENTENCE_MODEL_CONFIG,
    TOKENIZER_CONFIG,
    beyond_the_plain_chain,
    ends_by_normalising,
    modules_in,
    read_json,
    sentence_config_in,
)

SETTINGS, DEFAULT = "the settings file", "the default"
TOKEN_VECTORS = ("last_hidden_state", "token_embeddings")
SENTENCE_VECTOR = "sentence_embedding"
_SUPPORTED_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")
_DECIDED_BY_THE_GRAPH = ("transformer_task", "modality_config", "module_output_name")
_HARMLESS_VALUES: dict[str, list[Any]] = {
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "modality_config": [
        {modality: {"method": "forward", "method_output_name": output}}
        for modality, output in (("text", "last_hidden_state"), ("text", "logits"), ("image", "last_hidden_state"))
    ],
    "module_output_name": ["token_embeddings", "scores"],
}


class TaskConfig:
    """`model` holds config.json. As in sentence-transformers, that library's files count only beside modules.json."""

    def __init__(self, folder: Path, settings: TaskSettings, will_be_whole: bool = False) -> None:
        self.folder, self.settings = folder, settings
        self.model, self.export = self.file(CONFIG), self.file(EXPORT_RECORD)
        self.is_whole = will_be_whole or bool(self.export.get("whole"))
        """Whether the graph holds the whole chain of modules, or both of a CLIP model's encoders."""
        self.decided: dict[str, dict[str, Any]] = {}

    def file(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if the file is missing."""
        content: dict[str, Any] = read_json(self.folder, name)
        return content

    def decide(self, setting: str, *candidates: tuple[Any, str]) -> Any:
        """The settings file's value, or else the first that is not None. Each candidate is a value and its source."""
        for value, source in ((getattr(self.settings, setting, None), SETTINGS), *candidates):
            if value is not None:
                self.decided[setting] = {"value": value, "source": source}
                return value
        return None

    @property
    def architecture(self) -> str:
        return str((self.model.get("architectures") or [""])[0])

    @property
    def labels(self) -> tuple[str, ...]:
        if not (named := self.export.get("id2label") or self.model.get("id2label")):
            return tuple(f"LABEL_{number}" for number in range(self.model.get("num_labels", 2)))
        return tuple(str(named[str(number)]) for number in range(len(named)))

    @property
    def prompts(self) -> dict[str, str]:
        return self.sentence_model_config.get("prompts") or {}

    @cached_property
    def sentence_config(self) -> dict[str, Any]:
        return self.file(sentence_config_in(self.folder)) if self.modules else {}

    @cached_property
    def sentence_model_config(self) -> dict[str, Any]:
        config = self.file(SENTENCE_MODEL_CONFIG) if self.modules else {}
        if config.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder", "SparseEncoder"):
            raise unsupported("the kind of model", config["model_type"], SENTENCE_MODEL_CONFIG)
        return config

    @cached_property
    def modules(self) -> dict[str, str]:
        """sentence-transformers' modules in order, each with its folder."""
        if not self.is_whole and (what := beyond_the_plain_chain(self.folder, bool(self.settings.pooling))):
            raise LoadError(f"the graph lacks {what}; `modelpool export` makes a whole one from the safetensors")
        return dict(modules_in(self.folder))

    @property
    def normalises(self) -> bool | None:
        return ends_by_normalising(self.folder) if self.modules else None

    @property
    def chat_template(self) -> str | None:
        """The model's own template for messages."""
        if (path := self.folder / CHAT_TEMPLATE).is_file():
            return path.read_text("utf-8-sig")
        stated = self.file(TOKENIZER_CONFIG).get("chat_template")
        if isinstance(stated, list):
            return next((str(one["template"]) for one in stated if one["name"] == "default"), None)
        return stated and str(stated)

    def check_sentence_config(self) -> None:
        """Refuses any setting that is not known to be harmless, since it could change the answer."""
        given = dict(self.sentence_config)
        for key, supported in (("modality_config", "message"), ("processing_kwargs", "chat_template")):
            given[key] = {name: value for name, value in (given.get(key) or {}).items() if name != supported}
        for key, value in given.items():
            is_supported = key in _SUPPORTED_KEYS or (self.is_whole and key in _DECIDED_BY_THE_GRAPH)
            if value and not is_supported and value not in _HARMLESS_VALUES.get(key, ()):
                raise unsupported("the setting", {key: value}, sentence_config_in(self.folder))


def find_output(forward: MethodSpec, *names: str) -> str:
    """The first of these outputs that the graph has, or else its only output, unless that one's name rules it out."""
    given = forward.output_names
    if name := next((name for name in names if name in given), None):
        return name
    if len(given) == 1 and given[0] not in ("logits", "pooler_output", *TOKEN_VECTORS):
        return given[0]
    raise LoadError(f"the graph has no output named {quote(names[0])}, only {quote(given)}")


def unsupported(what: str, value: object, file: str) -> LoadError:
    return LoadError(f"{what} {quote(value)} in {file} is not supported")
