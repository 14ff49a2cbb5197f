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
    MODULES,
    SENTENCE_MODEL_CONFIG,
    TOKENIZER_CONFIG,
    read_json,
    sentence_config_in,
)

SETTINGS, DEFAULT = "the settings file", "the default"
TOKEN_VECTORS = ("last_hidden_state", "token_embeddings")
_SUPPORTED_MODULES = ["Transformer", "Pooling", "Normalize"]
_SUPPORTED_KEYS = ("max_seq_length", "do_lower_case", "unpad_inputs")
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

    def __init__(self, folder: Path, settings: TaskSettings) -> None:
        self.folder, self.settings = folder, settings
        self.model = self.file(CONFIG)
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
        if not (named := self.model.get("id2label")):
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
        if config.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise unsupported("the kind of model", config["model_type"], SENTENCE_MODEL_CONFIG)
        return config

    @cached_property
    def modules(self) -> dict[str, str]:
        """sentence-transformers' modules in order, each with its folder."""
        listed = read_json(self.folder, MODULES, list)
        kinds = [module["type"].rpartition(".")[2] for module in listed]
        for module, kind in zip(listed, kinds, strict=True):
            if not module["type"].startswith("sentence_transformers.") or kind not in _SUPPORTED_MODULES:
                raise unsupported("the module", module["type"], MODULES)
        if kinds != _SUPPORTED_MODULES[: len(listed)]:
            raise unsupported("this order of modules,", [module["type"] for module in listed], MODULES)
        modules = {kind: module.get("path", "") for module, kind in zip(listed, kinds, strict=True)}
        if (path := modules.get("Transformer", "").strip("./")) and self.file(f"{path}/{CONFIG}"):
            raise unsupported("a Transformer in the subfolder", path, MODULES)
        if path := modules.get("Normalize"):
            for key, value in self.file(name := f"{path}/{CONFIG}").items():
                if key in ("module_input_name", "module_output_name") and value not in (None, "sentence_embedding"):
                    raise unsupported("the setting", {key: value}, name)
        return modules

    def check_sentence_config(self) -> None:
        """Refuses any setting that is not known to be harmless, since it could change the answer."""
        name = sentence_config_in(self.folder)
        if "message" in (self.sentence_config.get("modality_config") or ()):
            raise _needs_chat_template(name)
        for key, value in self.sentence_config.items():
            if value and key not in _SUPPORTED_KEYS and value not in _HARMLESS_VALUES.get(key, ()):
                raise unsupported("the setting", {key: value}, name)

    def refuse_chat_template(self) -> None:
        """Without modules.json, sentence-transformers uses any chat template that it finds."""
        if not self.modules and (self.folder / CHAT_TEMPLATE).is_file():
            raise _needs_chat_template(CHAT_TEMPLATE)
        if not self.modules and self.file(TOKENIZER_CONFIG).get("chat_template") is not None:
            raise _needs_chat_template(TOKENIZER_CONFIG)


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


def _needs_chat_template(file: str) -> LoadError:
    return LoadError(
        f"going by {file}, sentence-transformers puts its texts in a chat template, which is not supported"
    )
