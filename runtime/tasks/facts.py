"""Reads what a model's files say, and remembers which file said it."""

from pathlib import Path
from typing import Any

from modelpool.runtime.errors import LoadError, quote
from modelpool.runtime.options import TaskSettings
from modelpool.runtime.pretrained.folder import CONFIG, SENTENCE_CONFIGS, read_json

SETTINGS, DEFAULT = "the settings file", "the default"
_USUAL: dict[str, list[Any]] = {
    "transformer_task": ["feature-extraction", "sequence-classification"],
    "modality_config": [
        {"text": {"method": "forward", "method_output_name": one}} for one in ("last_hidden_state", "logits")
    ],
    "module_output_name": ["token_embeddings", "scores"],
}


class Facts:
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
        name = next((name for name in SENTENCE_CONFIGS if (self.folder / name).is_file()), SENTENCE_CONFIGS[0])
        for key, value in (config := self.file(name)).items():
            if (
                value
                and key not in ("max_seq_length", "do_lower_case", "unpad_inputs")
                and value not in _USUAL.get(key, ())
            ):
                raise unsupported("the setting", {key: value}, name)
        return config

    def modules(self) -> dict[str, str]:
        """sentence-transformers' modules in order, each with its folder."""
        listed = read_json(self.folder, "modules.json", list)
        modules = {module["type"].rpartition(".")[2]: module.get("path", "") for module in listed}
        for module in listed:
            package, _, kind = module["type"].rpartition(".")
            if kind not in ("Transformer", "Pooling", "Normalize") or not package.startswith("sentence_transformers"):
                raise unsupported("the module", module["type"], "modules.json")
        if list(modules) != ["Transformer", "Pooling", "Normalize"][: len(listed)]:
            raise unsupported("this order of modules,", [module["type"] for module in listed], "modules.json")
        return modules


def unsupported(what: str, value: object, file: str) -> LoadError:
    return LoadError(f"{what} {quote(value)} in {file} is not supported")
