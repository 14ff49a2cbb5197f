"""Token classification, grouped into entities as transformers' `simple` strategy groups them."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.specs import Array, MethodSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG
from modelpool.runtime.tasks.classification import softmax
from modelpool.runtime.tasks.config import TaskConfig, find_output
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, TaskDefinition
from modelpool.runtime.tasks.text import TextInputs
from modelpool.runtime.tasks.tokens import Tokeniser, text_in
from modelpool.runtime.tasks.windows import Windows, read_in_windows

Entity = dict[str, Any]


class WindowedText(TextInputs):
    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        super().__init__(Tokeniser(config, forward, 1), ("text",))

    def __call__(self, row: Values, options: Options) -> Prepared:
        return read_in_windows(self._tokeniser, text_in(row, "text"), options.get("stride"))


class EntityFinder(Postprocessor):
    stage = "group"

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self.outputs, self._labels = (find_output(forward, "logits"),), config.labels
        config.decide("labels", (len(self._labels), CONFIG))

    def __call__(self, results: Sequence[Values], context: Windows, options: Options) -> Values:
        ignored = options.get("ignore_labels", ["O"])
        entities = [
            entity | {"text": context.text[entity["start"] : entity["end"]]}
            for result, spans in zip(results, context.spans, strict=True)
            for entity in self._grouped(result[self.outputs[0]][0, context.first :][: len(spans)], spans)
            if entity["label"] not in ignored
        ]
        return {"entities": [_without_overlaps(entities) if len(results) > 1 else entities]}

    def _grouped(self, logits: Array, spans: list[tuple[int, int]]) -> Iterator[Entity]:
        if logits.shape[1:] != (len(self._labels),):
            raise InvalidInputError(f"the graph doesn't give {len(self._labels)} scores for each token")
        scores, labels = softmax(logits).max(1), [self._labels[best] for best in logits.argmax(1)]
        kinds = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        starts = [
            at for at, label in enumerate(labels) if not at or label.startswith("B-") or kinds[at] != kinds[at - 1]
        ]
        for start, end in zip(starts, [*starts[1:], len(labels)], strict=True):
            label, score = labels[start].split("-", 1)[-1], float(np.mean(scores[start:end]))
            yield {"label": label, "score": score, "text": "", "start": spans[start][0], "end": spans[end - 1][1]}


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Of what two windows found in one place, the longer is kept, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=itemgetter("start")):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda one: (one["end"] - one["start"], one["score"]))
        else:
            kept.append(entity)
    return kept


TASK = TaskDefinition(
    method="tag",
    recognise=lambda config: CONFIG if config.architecture.endswith("ForTokenClassification") else None,
    preprocessor=WindowedText,
    postprocessor=EntityFinder,
)
