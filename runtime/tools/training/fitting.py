"""The training loop: a seeded split, epochs, and early stopping."""

import math
from collections.abc import Iterator

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.releases.training_records import Epoch, Progress, Report, Scores, TrainingOptions
from modelpool.runtime.tools.training.data import Dataset
from modelpool.runtime.tools.training.learner import Learner

_WORTHWHILE = 0.99
_DIVERGED = 10


class Fitting:
    """Making it checks the data. `run` trains, and then `report` is set and the learner holds the best weights."""

    report: Report

    def __init__(self, learner: Learner, data: Dataset, options: TrainingOptions) -> None:
        self.epochs: list[Epoch] = []
        self._learner, self._options = learner, options
        self._objective = learner.accept(data)
        self._random = np.random.default_rng(options.seed)
        held_out = min(len(data) - 1, max(1, round(len(data) * options.validation)))
        self.held_out, self.training = np.split(self._random.permutation(len(data)), [held_out])

    def run(self) -> Iterator[Progress]:
        options, rows = self._options, len(self.held_out) + len(self.training)
        for done in self._learner.prepare():
            yield Progress(phase="features", done=done, total=rows)
        before = best = latest = self._score()
        mark, marked_at, best_epoch = before.loss, 0, 0
        for number in range(1, options.epochs + 1):
            loss, latest = self._train_once(), self._score()
            if not math.isfinite(loss + latest.loss):
                raise self._diverged(number, before.loss, loss + latest.loss)
            self.epochs.append(
                Epoch(number=number, training_loss=loss, held_out_loss=latest.loss, held_out_accuracy=latest.accuracy)
            )
            if latest.loss < best.loss:
                best, best_epoch = latest, number
                self._learner.keep()
            if latest.loss < _WORTHWHILE * mark:
                mark, marked_at = latest.loss, number
            yield Progress(phase="training", done=number, total=options.epochs)
            if number - marked_at >= options.patience:
                break
        if not best_epoch and latest.loss > _DIVERGED * max(before.loss, self._objective.blind_loss()):
            raise self._diverged(len(self.epochs), before.loss, latest.loss)
        self.report = Report(
            loss="cross_entropy" if self._objective.link else "squared_error",
            training_rows=len(self.training),
            held_out_rows=len(self.held_out),
            before=before,
            after=best,
            best_epoch=best_epoch,
            epochs=self.epochs,
        )

    @np.errstate(all="ignore")  # an overflow shows in the loss
    def _train_once(self) -> float:
        order, size = self._random.permutation(self.training), self._options.batch_size
        batches = (order[start : start + size] for start in range(0, len(order), size))
        return sum(len(rows) * self._learner.learn(rows) for rows in batches) / len(order)

    @np.errstate(all="ignore")
    def _score(self) -> Scores:
        return self._objective.scores(self._learner.outputs(self.held_out), self.held_out)

    def _diverged(self, epoch: int, start: float, end: float) -> InvalidInputError:
        return InvalidInputError(
            f"the loss diverged, from {start:.3g} to {end:.3g} by epoch {epoch}; "
            f"try a learning rate below {self._options.learning_rate:g}"
        )
