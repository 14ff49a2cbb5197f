"""Object detection with the DETR family, with boxes in the pixels of the upright image."""

from collections.abc import Sequence

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG
from modelpool.runtime.tasks.classification import sigmoid, softmax
from modelpool.runtime.tasks.config import TaskConfig, unsupported
from modelpool.runtime.tasks.image_configs import DETECTORS, read_image_config
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, Preprocessor, TaskDefinition, image_processor

_THRESHOLD = 0.5
_LAST_CLASS_IS_NONE = ("Detr", "Yolos")
_MOST_OBJECTS = 100  # for the others but RT-DETR, which gives as many as it has queries


class ImageAndThreshold(Preprocessor):
    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self._images = images = image_processor(config, forward)
        self.stage, self.inputs = images.stage, (*images.inputs, TensorSpec("threshold", "float64", (), optional=True))

    def example(self) -> Values:
        return self._images.example()

    def __call__(self, row: Values, options: Options) -> Prepared:
        if not 0 <= (threshold := float(row.get("threshold", _THRESHOLD))) <= 1:
            raise InvalidInputError(f'input "threshold": expected a number from 0 to 1, got {threshold}')
        prepared = self._images(row, options)
        return Prepared(prepared.runs, (prepared.context, threshold))


class BoxFinder(Postprocessor):
    stage, outputs = "find boxes", ("logits", "pred_boxes")

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        if not {*self.outputs} <= {*forward.output_names}:
            raise LoadError(f"the graph must give {quote(self.outputs)}, and gives {quote(forward.output_names)}")
        self._family, self._labels = _family(config), config.labels
        config.decide("labels", (len(self._labels), CONFIG))

    def __call__(self, results: Sequence[Values], context: tuple[tuple[int, int], float], options: Options) -> Values:
        (size, threshold), (logits, boxes) = context, (results[0][name][0] for name in self.outputs)
        has_none = self._family in _LAST_CLASS_IS_NONE
        if logits.shape[1] != len(self._labels) + has_none:
            raise InvalidInputError(f"the graph gives {logits.shape[1]} scores for {len(self._labels)} labels")
        if has_none:
            scores = softmax(logits)[:, :-1]
            queries, classes = np.arange(len(scores)), scores.argmax(1)
        else:
            scores, most = sigmoid(logits), len(logits) if self._family == "RTDetr" else _MOST_OBJECTS
            queries, classes = np.divmod(np.argsort(-scores, None, stable=True)[:most], scores.shape[1])
        centres, sides = boxes[:, :2], boxes[:, 2:]
        corners = np.hstack([centres - sides / 2, centres + sides / 2]) * [*size, *size]
        objects = [
            {"label": self._labels[kind], "score": float(scores[query, kind]), "box": corners[query].tolist()}
            for query, kind in zip(queries, classes, strict=True)
            if scores[query, kind] > threshold
        ]
        return {"objects": [objects]}


def _family(config: TaskConfig) -> str:
    file, name, _ = read_image_config(config)
    if name not in DETECTORS:
        raise unsupported("for detection, the image processor", name, file)
    return name


TASK = TaskDefinition(
    method="detect",
    recognise=lambda config: CONFIG if config.architecture.endswith("ForObjectDetection") else None,
    preprocessor=ImageAndThreshold,
    postprocessor=BoxFinder,
    check=_family,
)
