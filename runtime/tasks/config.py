"""Reads what a model's files say, and remembers which file said it."""

from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.sources.pretrained import CONFIG, MODULES, SENTENCE_MODEL_CONFIG, read_json, sentence_config_in

SETTINGS, DEFAULT = "the settings file", "the default"
_MODULES = ["Transformer", "Pooling", "Normalize"]
_USUAL: dict[str, list[Any]] = {
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "modality_config": [
        {modality: {"method": "forward", "method_output_name": output}}
        for modality, output in (("text", "last_hidden_state"), ("text", "logits"), ("image", "last_hidden_state"))
    ],
    "module_output_name": ["token_embeddings", "scores"],
}


class TaskConfig:
    def __init__(self, folder: Path, settings: TaskSettings) -> None:
        self.folder, self.settings = folder, settings
        self.config = self.file(CONFIG)
        self.decided: dict[str, dict[str, Any]] = {}

    def file(self, name: str) -> dict[str, Any]:
        content: dict[str, Any] = read_json(self.folder, name)
        return content

    def decide(self, what: str, *candidates: tuple[Any, str]) -> Any:
        """The settings file's value, or else the first that is given. Each candidate is a value and its source."""
        for value, source in ((getattr(self.settings, what, None), SETTINGS), *candidates):
            if value is not None:
                self.decided[what] = {"value": value, "source": source}
                return value
        return None

    def sentence_config(self) -> dict[str, Any]:
        """Any setting in it that is not known to be harmless could change the answer."""
        config = self.file(name := sentence_config_in(self.folder)) if self.modules() else {}
        if "message" in (config.get("modality_config") or ()):
            raise needs_chat_template(name)
        for key, value in config.items():
            if (
                value
                and key not in ("max_seq_length", "do_lower_case", "unpad_inputs")
                and value not in _USUAL.get(key, ())
            ):
                raise unsupported("the setting", {key: value}, name)
        return config

    def sentence_model_config(self) -> dict[str, Any]:
        """Like `sentence_config`, it counts only beside modules.json, as in sentence-transformers."""
        config = self.file(SENTENCE_MODEL_CONFIG) if self.modules() else {}
        if config.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise unsupported("the kind of model", config["model_type"], SENTENCE_MODEL_CONFIG)
        return config

    def modules(self) -> dict[str, str]:
        """sentence-transformers' modules in order, each with its folder."""
        listed = read_json(self.folder, MODULES, list)
        for module in listed:
            if not module["type"].startswith("sentence_transformers.") or _kind(module) not in _MODULES:
                raise unsupported("the module", module["type"], MODULES)
        if [*map(_kind, listed)] != _MODULES[: len(listed)]:
            raise unsupported("this order of modules,", [module["type"] for module in listed], MODULES)
        modules = {_kind(module): module.get("path", "") for module in listed}
        if (path := modules.get("Transformer", "").strip("./")) and self.file(f"{path}/{CONFIG}"):
            raise unsupported("a Transformer in the subfolder", path, MODULES)
        if path := modules.get("Normalize"):
            for key, value in self.file(name := f"{path}/{CONFIG}").items():
                if key in ("module_input_name", "module_output_name") and value not in (None, "sentence_embedding"):
                    raise unsupported("the setting", {key: value}, name)
        return modules


def _kind(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]


def needs_chat_template(file: str) -> LoadError:
    return LoadError(
        f"going by {file}, sentence-transformers puts its texts in a chat template, which is not supported"
    )


def unsupported(what: str, value: object, file: str) -> LoadError:
    return LoadError(f"{what} {quote(value)} in {file} is not supported")
