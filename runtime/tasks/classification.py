"""The tasks that read a model's logits: reranking, and the classification of texts and of images."""

from collections.abc import Callable

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, SENTENCE_MODEL_CONFIG
from modelpool.runtime.tasks.config import TaskConfig, find_output, unsupported
from modelpool.runtime.tasks.task import Options, Postprocessor, TaskDefinition, image_processor
from modelpool.runtime.tasks.text import TextProcessor

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
}
_BY_TORCH_CLASS = {"Identity": "none", "Sigmoid": "sigmoid"}
_BY_PROBLEM_TYPE = {"regression": "none", "multi_label_classification": "sigmoid"}


class Scorer(Postprocessor):
    stage = "score"

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self.output = find_output(forward, "logits")
        default = "sigmoid" if len(config.labels) == 1 else "softmax"
        self._activation = config.decide("activation", self._stated_activation(config), (default, CONFIG))

    def __call__(self, output: Array, options: Options) -> Values:
        activation = _ACTIVATIONS[options.get("activation", self._activation)]
        return {"score": activation(output[0].astype(np.float64).ravel()).astype(np.float32)}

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

    def __call__(self, output: Array, options: Options) -> Values:
        scores, best = super().__call__(output, options)["score"], int(output[0].argmax())
        if len(scores) != len(self.labels):
            raise InvalidInputError(f"the graph gives {len(scores)} scores for {len(self.labels)} labels")
        return {"label": np.array([self.labels[best]], object), "score": scores[[best]], "scores": scores[None]}

    def _stated_activation(self, config: TaskConfig) -> tuple[str | None, str]:
        return _BY_PROBLEM_TYPE.get(config.model.get("problem_type") or ""), CONFIG


def _classifies_text(config: TaskConfig, forward: MethodSpec) -> str | None:
    return CONFIG if config.architecture.endswith("ForSequenceClassification") else None


def _query_and_text(config: TaskConfig, forward: MethodSpec) -> TextProcessor:
    config.refuse_chat_template()
    return TextProcessor(config, forward, ("query", "text"))


RERANK = TaskDefinition(
    method="rerank",
    recognise=lambda config, forward: CONFIG if _classifies_text(config, forward) and len(config.labels) == 1 else None,
    preprocessor=_query_and_text,
    postprocessor=Scorer,
)
TEXT = TaskDefinition(
    method="classify",
    recognise=_classifies_text,
    preprocessor=lambda config, forward: TextProcessor(config, forward, ("text",), optional=("text_pair",)),
    postprocessor=Classifier,
)
IMAGE = TaskDefinition(
    method="classify",
    recognise=lambda config, forward: CONFIG if "ForImageClassification" in config.architecture else None,
    preprocessor=image_processor,
    postprocessor=Classifier,
)
