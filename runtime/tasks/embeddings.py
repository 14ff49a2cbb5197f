"""The tasks that give one vector for a text or an image, pooled and normalised as sentence-transformers does."""

from collections.abc import Callable

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, MODULES, SENTENCE_MODEL_CONFIG
from modelpool.runtime.tasks.config import DEFAULT, TOKEN_VECTORS, TaskConfig, find_output, unsupported
from modelpool.runtime.tasks.task import Options, Postprocessor, TaskDefinition, image_processor
from modelpool.runtime.tasks.text import IDS, TextProcessor

# Each takes [tokens, size]. The padding has been removed, so none needs a mask.
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(0),
    "lasttoken": lambda tokens: tokens[-1],
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "pooler": np.ravel,
}
_BY_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_LEAST_NORM = 1e-12


class Embedder(Postprocessor):
    stage = "pool"

    def __init__(self, config: TaskConfig, forward: MethodSpec, default_pooling: str) -> None:
        normalizes = "Normalize" in config.modules if config.modules else None
        self._pooling = config.decide("pooling", _stated_pooling(config), (default_pooling, DEFAULT))
        self._normalize = config.decide("normalize", (normalizes, MODULES), (False, DEFAULT))
        self._dimensions = config.decide(
            "dimensions", (config.sentence_model_config.get("truncate_dim"), SENTENCE_MODEL_CONFIG)
        )
        self.output = find_output(forward, *(["pooler_output"] if self._pooling == "pooler" else TOKEN_VECTORS))
        if self._pooling != "pooler" and (shape := forward.output(self.output).shape) and len(shape) != 3:
            raise LoadError(f"the graph's output {quote(self.output)} doesn't have a vector for each token")

    def __call__(self, output: Array, options: Options) -> Values:
        vector = _POOLINGS[self._pooling](output[0].astype(np.float32, copy=False))
        vector = (_unit(vector) if self._normalize and options.get("normalize", True) else vector)[: self._dimensions]
        if (asked := options.get("dimensions")) and asked > len(vector):
            raise InvalidInputError(f'"dimensions" is {asked}, but the model gives {len(vector)}')
        if options.get("normalize", asked):
            vector = _unit(vector[:asked])
        return {"embedding": vector[None, :asked].copy()}  # a view would keep every token's vector alive


def _unit(vector: Array) -> Array:
    return vector / max(float(np.sqrt(np.square(vector).sum())), _LEAST_NORM)


def _stated_pooling(config: TaskConfig) -> tuple[str | None, str]:
    """The pooling that sentence-transformers' Pooling module names, and that module's config file."""
    if "Pooling" not in config.modules or config.settings.pooling:
        return None, MODULES
    if not (stated := config.file(file := f"{config.modules['Pooling']}/{CONFIG}")):
        raise LoadError(f"{MODULES} names {file}, which is missing")
    flags = [key.removeprefix("pooling_mode_") for key, on in stated.items() if key.startswith("pooling_mode_") and on]
    modes = stated.get("pooling_mode") or [_BY_FLAG.get(flag, flag) for flag in flags]
    if (pooling := modes if isinstance(modes, str) else "+".join(modes)) not in _POOLINGS:
        raise unsupported("the pooling", pooling, file)
    if not stated.get("include_prompt", True) and (config.settings.prompt or any(config.prompts.values())):
        raise unsupported("leaving the prompt out of the pooling,", "include_prompt", file)
    return pooling, file


def _has_no_head(config: TaskConfig, forward: MethodSpec) -> str | None:
    return CONFIG if config.architecture.endswith("Model") and "Head" not in config.architecture else None


def _embeds_text(config: TaskConfig, forward: MethodSpec) -> str | None:
    if "Pooling" in config.modules:
        return MODULES
    return _has_no_head(config, forward) if IDS in forward.inputs_by_name else None


def _text(config: TaskConfig, forward: MethodSpec) -> TextProcessor:
    config.refuse_chat_template()
    return TextProcessor(config, forward, ("text",))


def _text_embedder(config: TaskConfig, forward: MethodSpec) -> Embedder:
    is_causal = config.architecture.endswith("ForCausalLM") and config.model.get("is_causal", True)
    return Embedder(config, forward, "lasttoken" if is_causal else "mean")


def _image_embedder(config: TaskConfig, forward: MethodSpec) -> Embedder:
    return Embedder(config, forward, "pooler" if "pooler_output" in forward.outputs_by_name else "cls")


TEXT = TaskDefinition(method="embed", recognise=_embeds_text, preprocessor=_text, postprocessor=_text_embedder)
IMAGE = TaskDefinition(
    method="embed", recognise=_has_no_head, preprocessor=image_processor, postprocessor=_image_embedder
)
