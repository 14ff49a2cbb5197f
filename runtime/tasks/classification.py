"""The tasks that read a model's logits: reranking, and the classification of texts and of images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, SENTENCE_MODEL_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, find_output, unsupported
from modelpool.runtime.tasks.image_configs import read_image_config
from modelpool.runtime.tasks.messages import sentence_processor
from modelpool.runtime.tasks.task import Options, Postprocessor, TaskDefinition, image_processor
from modelpool.runtime.tasks.text import TextProcessor


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    exact = logits.astype(np.float64)
    return np.exp(exact - np.logaddexp.reduce(exact, -1, keepdims=True))


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"none": np.asarray, "sigmoid": sigmoid, "softmax": softmax}
_BY_TORCH_CLASS = {"Identity": "none", "Sigmoid": "sigmoid"}
_BY_PROBLEM_TYPE = {"regression": "none", "multi_label_classification": "sigmoid"}


class Scorer(Postprocessor):
    stage, needs_context = "score", False

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self.outputs = (find_output(forward, "logits"),)
        default = "sigmoid" if _gives_one_score(config) else "softmax"
        self._activation = config.decide("activation", self._stated_activation(config), (default, CONFIG))

    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values:
        activation = _ACTIVATIONS[options.get("activation", self._activation)]
        return {"score": activation(results[0][self.outputs[0]].ravel()).astype(np.float32)}

    def _stated_activation(self, config: TaskConfig) -> tuple[str | None, str]:
        for name, file in (
            (config.sentence_model_config.get("activation_fn"), SENTENCE_MODEL_CONFIG),
            ((config.model.get("sentence_transformers") or {}).get("activation_fn"), CONFIG),
            (config.model.get("sbert_ce_default_activation_function"), CONFIG),
        ):
            if name:
                if (activation := _BY_TORCH_CLASS.get(name.rpartition(".")[2])) and name.startswith("torch."):
                    return activation, file
                raise unsupported("the activation", name, file)
        return None, CONFIG


class Classifier(Scorer):
    stage = "label"
    labels: tuple[str, ...]

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        super().__init__(config, forward)
        self.labels = config.labels
        config.decide("labels", (len(self.labels), CONFIG))

    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values:
        scores, best = super().__call__(results, None, options)["score"], int(results[0][self.outputs[0]].argmax())
        if len(scores) != len(self.labels):
            raise InvalidInputError(f"the graph gives {len(scores)} scores for {len(self.labels)} labels")
        return {"label": np.array([self.labels[best]], object), "score": scores[[best]], "scores": scores[None]}

    def _stated_activation(self, config: TaskConfig) -> tuple[str | None, str]:
        return _BY_PROBLEM_TYPE.get(config.model.get("problem_type") or ""), CONFIG


def classifies_text(config: TaskConfig) -> str | None:
    return CONFIG if config.architecture.endswith("ForSequenceClassification") else None


def _gives_one_score(config: TaskConfig) -> bool:
    return len(config.labels) == 1 or config.is_whole


def _reranks(config: TaskConfig) -> str | None:
    if config.is_whole and config.sentence_model_config.get("model_type") == "CrossEncoder":
        return SENTENCE_MODEL_CONFIG
    return classifies_text(config) if _gives_one_score(config) else None


def _classifies_images(config: TaskConfig) -> str | None:
    is_timms = "pretrained_cfg" in config.model and config.model.get("num_classes") and not config.architecture
    return CONFIG if is_timms or "ForImageClassification" in config.architecture else None


RERANK = TaskDefinition(
    method="rerank",
    recognise=_reranks,
    preprocessor=lambda config, forward: sentence_processor(config, forward, ("query", "text")),
    postprocessor=Scorer,
)
TEXT = TaskDefinition(
    method="classify",
    recognise=classifies_text,
    preprocessor=lambda config, forward: TextProcessor(config, forward, ("text",), optional=("text_pair",)),
    postprocessor=Classifier,
)
IMAGE = TaskDefinition("classify", _classifies_images, image_processor, Classifier, check=read_image_config)
