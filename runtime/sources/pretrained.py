"""Which files such a folder has, and what they say."""

import json
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.sources.places import VERSION_NAME

CONFIG = "config.json"
EXPORT_RECORD = "export.json"
GRAPHS = ("model.onnx", "onnx/model.onnx")
"""The float graph's usual places. Quantised ones have other names."""
SAFETENSORS = ("model.safetensors", "model-00001-of-*.safetensors")
SENTENCE_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
MODULES = "modules.json"
SENTENCE_MODEL_CONFIG = "config_sentence_transformers.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
IMAGE_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"
DESCRIPTIONS = (
    CONFIG,
    MODULES,
    "1_Pooling/config.json",
    "2_Normalize/config.json",
    *SENTENCE_CONFIGS,
    SENTENCE_MODEL_CONFIG,
    IMAGE_CONFIG,
    PROCESSOR_CONFIG,
    "tokenizer.json",
    TOKENIZER_CONFIG,
    CHAT_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
)


def weights_in(folder: Path, patterns: tuple[str, ...] = (*GRAPHS, *SAFETENSORS)) -> Path | None:
    """The graph or, failing that, the weights to export. None for any other folder."""
    try:
        if not (folder / CONFIG).is_file():
            return None
        return next((path for pattern in patterns for path in folder.glob(pattern)), None)
    except OSError:  # such as lost+found
        return None


def folder_of(model: Path) -> Path | None:
    """The folder that describes a model file: its own, or the one above its `onnx/`."""
    places = model.parents[: 2 if model.parent.name.lower() == "onnx" else 1]
    return next((folder for folder in reversed(places) if (folder / CONFIG).is_file()), None)


def descriptions_of(model: Path) -> list[Path]:
    """Whether or not they exist."""
    if (folder := folder_of(model)) is None:
        return []
    modules = folder.glob(f"*/{CONFIG}") if (folder / MODULES).exists() else ()  # which may name any folder
    own = sorted(path for path in modules if not VERSION_NAME.fullmatch(path.parent.name))
    return [*dict.fromkeys([*(folder / name for name in (*DESCRIPTIONS, EXPORT_RECORD)), *own])]


def deciding_files(folder: Path) -> list[str]:
    """The files that change this model's answers by being there, so that a copy which lacks one is not the model."""
    config = read_json(folder, CONFIG)
    if not config.keys() & {"architectures", "model_type"}:
        return []
    if (folder / PROCESSOR_CONFIG).is_file() and "image_processor" in read_json(folder, PROCESSOR_CONFIG):
        return []
    if (folder / IMAGE_CONFIG).is_file() or "num_channels" in config:
        return [IMAGE_CONFIG]
    tokenizer = [TOKENIZER_CONFIG, "tokenizer.json"]
    if modules := read_json(folder, MODULES, list):
        pooling = [f"{one['path']}/{CONFIG}" for one in modules if one["type"].endswith(".Pooling")]
        return [*pooling, sentence_config_in(folder), SENTENCE_MODEL_CONFIG, *tokenizer]
    is_classifier = "Classification" in str(config.get("architectures")) and len(config.get("id2label") or ()) != 1
    return tokenizer if is_classifier else [MODULES, *tokenizer, CHAT_TEMPLATE]


def sentence_config_in(folder: Path) -> str:
    return next((name for name in SENTENCE_CONFIGS if (folder / name).is_file()), SENTENCE_CONFIGS[0])


def needs_export(model: Path | bytes) -> bool:
    return isinstance(model, Path) and model.suffix.lower() == ".safetensors"


def was_exported(folder: Path) -> bool:
    return (folder / EXPORT_RECORD).is_file()


def read_json(folder: Path, name: str, kind: type = dict) -> Any:
    """Empty if the file is missing."""
    try:
        content = json.loads((folder / name).read_bytes())
    except FileNotFoundError:
        return kind()
    except OSError as error:
        raise LoadError(f"{name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(content, kind):
        raise LoadError(f"{name} must hold a JSON {'object' if kind is dict else 'array'}, got {quote(content)}")
    return content
