"""Which files such a folder has, and what they say."""

import json
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines.genai.protocol import graph_in

CONFIG = "config.json"
EXPORT_RECORD = "export.json"
GRAPHS = ("model.onnx", "onnx/model.onnx")
"""The float graph's usual places. Quantised ones have other names."""
SAFETENSORS = ("model.safetensors", "model-00001-of-*.safetensors", "0_*/model.safetensors")
_ANY_WEIGHTS = (*GRAPHS, *SAFETENSORS)
SENTENCE_CONFIGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
MODULES = "modules.json"
SENTENCE_MODEL_CONFIG = "config_sentence_transformers.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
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
    "vocab.json",
    GENERATION_CONFIG,
)
DESCRIBING_KEYS = {"architectures", "model_type", "pretrained_cfg"}
"""Some other program's config.json has none of these."""
DUAL_ENCODERS = ("CLIPModel", "SiglipModel")
_PLAIN_CHAIN = ["Transformer", "Pooling", "Normalize"]
_PLAIN_POOLINGS = ("mean", "cls", "max", "lasttoken", "mean_sqrt_len_tokens")
_POOLING_BY_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def weights_in(folder: Path, patterns: tuple[str, ...] = _ANY_WEIGHTS) -> Path | None:
    """The graph or, failing that, the weights to export. None for any other folder."""
    try:
        if not _is_described(folder):
            return None
        if patterns is _ANY_WEIGHTS and (own := graph_in(folder)):
            patterns = (own, *SAFETENSORS, *GRAPHS)
        found = [path for pattern in patterns for path in folder.glob(pattern)]
        if len(found) > 1 and not was_exported(folder) and needs_whole_export(folder):
            return next(filter(needs_export, found), found[0])
        return found[0] if found else None
    except OSError:  # such as lost+found
        return None


def folder_of(model: Path) -> Path | None:
    """The folder that describes a model file: its own, or the one above its `onnx/` or its first module's."""
    name = model.parent.name
    is_inner = name.lower() == "onnx" or (name.startswith("0_") and (model.parents[1] / MODULES).is_file())
    return next(filter(_is_described, reversed(model.parents[: 1 + is_inner])), None)


def _is_described(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / MODULES).is_file()


def descriptions_of(model: Path) -> list[Path]:
    """Whether or not they exist."""
    if (folder := folder_of(model)) is None:
        return []
    own = []
    if (folder / MODULES).exists():  # which may name any folder
        with suppress(LoadError):
            own = [file for _, path in modules_in(folder) if path for file in sorted((folder / path).glob("*.*"))]
    return [*dict.fromkeys([*(folder / name for name in (*DESCRIPTIONS, EXPORT_RECORD)), *own])]


def modules_in(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each of sentence-transformers' modules, in order."""
    modules = []
    for module in read_json(folder, MODULES, list):
        kind, path = (str(module.get(key, "")) if isinstance(module, dict) else "" for key in ("type", "path"))
        if not kind.startswith("sentence_transformers."):
            raise LoadError(f"the module {quote(kind)} in {MODULES} is the repository's own code, which is never run")
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise LoadError(f"the path {quote(path)} in {MODULES} leads out of the model's folder")
        modules.append((kind.rpartition(".")[2], "/".join(Path(path).parts)))
    return modules


def first_module(folder: Path) -> Path:
    """Where the encoder's own files are. Older releases of sentence-transformers gave it a subfolder."""
    inner = folder / next((path for _, path in modules_in(folder)), "")
    return inner if any(inner.glob("*.json")) else folder


def pooling_in(stated: dict[str, Any]) -> str:
    """The mode that a Pooling module's config names. Several are joined by `+`."""
    flags = [key.removeprefix("pooling_mode_") for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    modes = stated.get("pooling_mode") or [_POOLING_BY_FLAG.get(flag, flag) for flag in flags]
    return modes if isinstance(modes, str) else "+".join(modes)


def ends_by_normalising(folder: Path) -> bool:
    kind, path = modules_in(folder)[-1]
    stated = read_json(folder, f"{path}/{CONFIG}") if path else {}
    names = {stated.get(f"module_{end}_name") for end in ("input", "output")}
    return kind == "Normalize" and names <= {None, "sentence_embedding"}


def beyond_the_plain_chain(folder: Path, pooling_is_set: bool = False) -> str | None:
    """What the model's modules do that the encoder's graph, a pooling and a normalisation don't."""
    if not (modules := modules_in(folder)):
        return None
    for (kind, _), plain in zip_longest(modules, _PLAIN_CHAIN[: len(modules)]):
        if kind != plain or (kind == "Normalize" and len(modules) == 3 and not ends_by_normalising(folder)):
            return f"the module {kind} of {MODULES}"
    if first_module(folder) != folder:
        return f"the files in {modules[0][1]}"
    if len(modules) > 1 and not pooling_is_set and (stated := read_json(folder, f"{modules[1][1]}/{CONFIG}")):
        if pooling_in(stated) not in _PLAIN_POOLINGS:
            return f"the pooling {quote(pooling_in(stated))}"
        if not stated.get("include_prompt", True):
            return "a pooling without the prompt (include_prompt)"
    return None


def architecture_in(folder: Path) -> str:
    return str((read_json(folder, CONFIG).get("architectures") or [""])[0])


def needs_whole_export(folder: Path) -> bool:
    """Whether the graphs that other programs export hold too little of this model."""
    try:
        return architecture_in(folder) in DUAL_ENCODERS or beyond_the_plain_chain(folder) is not None
    except (LoadError, TypeError, KeyError):  # loading it will say why
        return False


def deciding_files(folder: Path) -> list[str]:
    """The files that change this model's answers by being there, so that a copy which lacks one is not the model."""
    config = read_json(folder, CONFIG)
    if not config.keys() & {"architectures", "model_type"}:
        return []
    if (folder / PROCESSOR_CONFIG).is_file() and "image_processor" in read_json(folder, PROCESSOR_CONFIG):
        return []
    if (folder / IMAGE_CONFIG).is_file() or "num_channels" in config:
        return [IMAGE_CONFIG]
    tokenizer = [TOKENIZER_CONFIG, "tokenizer.json", *[GENERATION_CONFIG] * bool(graph_in(folder))]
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
