"""The tasks that give one vector for a text or an image, pooled and normalised as sentence-transformers does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.accuracy import unit
from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, IMAGE_CONFIG, MODULES, SENTENCE_MODEL_CONFIG, pooling_in
from modelpool.runtime.tasks.config import DEFAULT, SENTENCE_VECTOR, TOKEN_VECTORS, TaskConfig, find_output
from modelpool.runtime.tasks.image_configs import read_image_config
from modelpool.runtime.tasks.messages import sentence_processor
from modelpool.runtime.tasks.task import Options, Postprocessor, TaskDefinition, image_processor
from modelpool.runtime.tasks.text import PROMPT_NAME

# Each takes [tokens, size]. The padding has been removed, so none needs a mask.
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "lasttoken": lambda tokens: tokens[-1],
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "pooler": np.ravel,
    "graph": np.ravel,
}
_POOLED_OUTPUTS = {"pooler": "pooler_output", "graph": SENTENCE_VECTOR}


class Embedder(Postprocessor):
    stage, needs_context = "pool", False

    def __init__(self, config: TaskConfig, forward: MethodSpec, default_pooling: str = "mean") -> None:
        self._pooling = config.decide("pooling", _stated_pooling(config), (default_pooling, DEFAULT))
        self._normalize = config.decide("normalize", (config.normalises, MODULES), (False, DEFAULT))
        self._dimensions = config.decide(
            "dimensions", (config.sentence_model_config.get("truncate_dim"), SENTENCE_MODEL_CONFIG)
        )
        pooled = _POOLED_OUTPUTS.get(self._pooling)
        self.outputs = (output := find_output(forward, *([pooled] if pooled else TOKEN_VECTORS)),)
        if not pooled and (shape := forward.output(output).shape) and len(shape) != 3:
            raise LoadError(f"the graph's output {quote(output)} doesn't have a vector for each token")

    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values:
        vector = _POOLINGS[self._pooling](results[0][self.outputs[0]][0].astype(np.float32, copy=False))
        if self._normalize and options.get("normalize", True):
            vector = unit(vector)
        return {"embedding": vector[None, : self._dimensions].copy()}  # a view would keep every token's vector alive


def _stated_pooling(config: TaskConfig) -> tuple[str | None, str]:
    """The pooling that sentence-transformers' Pooling module names, and that module's config file."""
    if config.is_whole:
        if config.settings.pooling:
            raise LoadError("its pooling is a part of its graph, so `pooling` can't be set")
        return "graph", MODULES if config.modules else CONFIG
    if "Pooling" not in config.modules or config.settings.pooling:
        return None, MODULES
    if not (stated := config.file(file := f"{config.modules['Pooling']}/{CONFIG}")):
        raise LoadError(f"{MODULES} names {file}, which is missing")
    return pooling_in(stated), file


def _has_no_head(config: TaskConfig) -> str | None:
    is_bare = config.architecture.endswith("Model") and not any(map(config.architecture.count, ("Head", "Decoder")))
    return CONFIG if is_bare or "pretrained_cfg" in config.model else None


def _embeds_text(config: TaskConfig) -> str | None:
    if config.is_whole:
        return None if config.sentence_model_config.get("model_type") == "CrossEncoder" else MODULES
    if "Pooling" in config.modules:
        return MODULES
    sees = config.model.keys() & {"num_channels", "pretrained_cfg"} or (config.folder / IMAGE_CONFIG).is_file()
    return _has_no_head(config) if "vocab_size" in config.model or not sees else None


def _text_embedder(config: TaskConfig, forward: MethodSpec) -> Embedder:
    is_causal = config.architecture.endswith("ForCausalLM") and config.model.get("is_causal", True)
    return Embedder(config, forward, "lasttoken" if is_causal else "mean")


def _image_embedder(config: TaskConfig, forward: MethodSpec) -> Embedder:
    return Embedder(config, forward, "pooler" if "pooler_output" in forward.outputs_by_name else "cls")


TEXT = TaskDefinition(
    method="embed",
    recognise=_embeds_text,
    preprocessor=lambda config, forward: sentence_processor(config, forward, ("text",), (PROMPT_NAME,)),
    postprocessor=_text_embedder,
)
IMAGE = TaskDefinition("embed", _has_no_head, image_processor, _image_embedder, check=read_image_config)
