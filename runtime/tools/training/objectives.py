"""The losses. Each is a mean, as in PyTorch, and cross-entropy starts from logits so that it can't overflow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.runtime.core.specs import Array
from modelpool.runtime.releases.training_records import Scores
from modelpool.runtime.tools.training.activations import log_softmax, sigmoid
from modelpool.runtime.tools.training.data import Dataset

Link: TypeAlias = Literal["softmax", "sigmoid"]
Classes: TypeAlias = Sequence[int | str]


@dataclass(frozen=True)
class Objective:
    expected: Array
    """For each row, what each column of the output should be."""
    link: Link | None
    """How logits become probabilities. None for squared error."""
    exclusive: bool = False
    """Whether the answer is the one largest column."""

    def loss(self, output: Array, rows: Array) -> tuple[float, Array]:
        """The loss, and its gradient."""
        got, expected = output.reshape(len(rows), -1), self.expected[rows]
        if self.link == "softmax":
            logs = log_softmax(got)
            total, slope, count = -(expected * logs).sum(), np.exp(logs) - expected, len(rows)
        elif self.link == "sigmoid":
            total, slope, count = (np.logaddexp(0, got) - expected * got).sum(), sigmoid(got) - expected, got.size
        else:
            total, slope, count = np.square(got - expected).sum(), 2 * (got - expected), got.size
        return float(total) / count, (slope / count).astype(output.dtype).reshape(output.shape)

    def scores(self, output: Array, rows: Array) -> Scores:
        got, expected = output.reshape(len(rows), -1), self.expected[rows]
        right = got.argmax(1) == expected.argmax(1) if self.exclusive else ((got > 0) == expected).all(1)
        return Scores(loss=self.loss(output, rows)[0], accuracy=float(right.mean()) if self.link else None)

    def blind_loss(self) -> float:
        """The lowest loss of a model that ignores its inputs."""
        return math.log(max(2, self.expected.shape[1])) if self.link else float(self.expected.var(0).mean())


def objective_for(data: Dataset, shape: tuple[int, ...], link: Link | None, classes: Classes | None) -> Objective:
    """`shape` is one row's output."""
    columns, answers = math.prod(shape), data.answers.reshape(len(data), -1)
    got = list(data.answers.shape)
    if not data.has_labels:
        if answers.shape[1] != columns or _wide_axes(got[1:]) not in (_wide_axes(shape), [columns]):
            raise InvalidInputError(f'"targets": expected shape {[len(data), *shape]}, got {got}')
        return Objective(answers, None)
    if len(_wide_axes(shape)) > 1:
        raise InvalidInputError(f'"labels" need one score for each class, but a row\'s output has shape {list(shape)}')
    if link == "sigmoid" and answers.shape[1] == columns > 1:  # any number of classes for each row
        return Objective(_positions(answers, (0, 1)).astype(np.float32), link)
    if answers.shape[1] != 1:
        raise InvalidInputError(f'"labels": expected one class for each row, in shape [{len(data)}], got {got}')
    positions = _positions(answers, classes or range(max(2, columns)))
    if columns == 1:
        return Objective(positions.astype(np.float32), "sigmoid")
    return Objective((positions == np.arange(columns)).astype(np.float32), link or "softmax", exclusive=True)


def _wide_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _positions(labels: Array, classes: Classes) -> Array:
    position = {label: index for index, label in enumerate(classes)}
    try:
        return np.reshape([position[label] for label in labels.ravel().tolist()], labels.shape)
    except KeyError as error:
        [label] = error.args
        if isinstance(label, str) and isinstance(classes[0], str):
            raise InvalidInputError(unknown("label", label, map(str, classes))) from None
        known = f"0 to {classes[-1]}" if list(classes) == list(range(len(classes))) else quote(classes)
        raise InvalidInputError(f"unknown label {quote(label)}; the model's classes are {known}") from None
