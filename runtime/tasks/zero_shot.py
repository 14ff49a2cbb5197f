"""Zero-shot classification: an NLI model says how far a text entails a sentence about each label."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, quote
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG
from modelpool.runtime.tasks.classification import Classifier, classifies_text, softmax
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.task import Options, Postprocessor, Prepared, TaskDefinition
from modelpool.runtime.tasks.text import TextProcessor
from modelpool.runtime.tasks.tokens import text_in, token_notes

MAX_LABELS = 1024
_TEMPLATE = "This example is {}."


class Choice(NamedTuple):
    labels: list[str]
    is_multi_label: bool


class Hypotheses(TextProcessor):
    """With `text_pair` in place of `labels`, the model classifies that pair with its own labels."""

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        super().__init__(config, forward, ("text",), ("text_pair",))
        text, text_pair = self.inputs
        labels = TensorSpec("labels", "string", (-1,), optional=True, is_for_all_rows=True)
        template = TensorSpec("template", "string", (-1,), optional=True)
        self.inputs = text, labels, TensorSpec("multi_label", "bool", (), optional=True), template, text_pair

    def example(self) -> Values:
        return super().example() | {"labels": np.array(["animals", "finance"], object)}

    def weight(self, row: Values) -> int:
        labels, around = row.get("labels", [""]), ("text", "text_pair", "template")
        return sum(len(row[name][0]) for name in around if name in row) * len(labels) + sum(map(len, labels))

    def __call__(self, row: Values, options: Options) -> Prepared:
        if row.keys() == {"text", "text_pair"}:
            return super().__call__(row, options)
        if "text_pair" in row or not len(labels := row.get("labels", ())):
            raise InvalidInputError('send "labels" to choose from, or else only "text" and "text_pair"')
        if len(labels) > MAX_LABELS:
            raise TooLargeError(f"there are {len(labels)} labels, over the limit of {MAX_LABELS}")
        if (template := text_in(row, "template") if "template" in row else _TEMPLATE).count("{}") != 1:
            raise InvalidInputError(f"the template must have {{}} once, where the label goes; got {quote(template)}")
        tokeniser = self._tokeniser
        from_left = options.get("truncation_direction", tokeniser.side) == "left"
        ids, runs, is_cut = tokeniser.enough_ids(text_in(row, "text"), from_left), [], False
        for label in labels:
            hypothesis = tokeniser.enough_ids(template.replace("{}", label))
            if (room := tokeniser.room(2) - len(hypothesis)) < 1:
                raise InvalidInputError(f"the label {quote(label)}, in its template, leaves no room for the text")
            runs.append(tokeniser.inputs(ids[-room:] if from_left else ids[:room], hypothesis))
            is_cut |= len(ids) > room
        if is_cut and not options.get("truncate", self._truncate):
            raise tokeniser.too_long()
        return Prepared(runs, Choice([*labels], bool(row.get("multi_label"))), token_notes(runs, is_cut))


class Entailment(Postprocessor):
    stage = "label"

    def __init__(self, config: TaskConfig, forward: MethodSpec) -> None:
        self._of_a_pair = Classifier(config, forward)
        if (entails := _entailment(config)) is None:
            raise LoadError(f'no label in {CONFIG} begins with "entail", so it is not known which class means that')
        self.outputs, self._classes = self._of_a_pair.outputs, [-1 if entails == 0 else 0, entails]

    def __call__(self, results: Sequence[Values], context: Choice | None, options: Options) -> Values:
        if context is None:
            return self._of_a_pair(results, None, options)
        logits = np.concatenate([result[self.outputs[0]] for result in results])[:, self._classes]
        is_each_alone = context.is_multi_label or len(logits) == 1
        scores = (softmax(logits)[:, 1] if is_each_alone else softmax(logits[:, 1])).astype(np.float32)
        best = int(scores.argmax())
        return {"label": np.array([context.labels[best]], object), "score": scores[[best]], "scores": scores[None]}


def _entailment(config: TaskConfig) -> int | None:
    return next((at for at, label in enumerate(config.labels) if label.lower().startswith("entail")), None)


TASK = TaskDefinition(
    method="classify",
    recognise=lambda config: None if _entailment(config) is None else classifies_text(config),
    preprocessor=Hypotheses,
    postprocessor=Entailment,
)
