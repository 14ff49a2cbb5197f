"""Trains a circle or TFLite model with onert's own trainer. It can crash, so it belongs in a worker process."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
from onert.experimental import train

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, unknown
from modelpool.runtime.core.specs import Array
from modelpool.runtime.engines.faults import failing_as, loading
from modelpool.runtime.engines.onert import model_file
from modelpool.runtime.engines.onert.session import Session
from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.runtime.tools.training.data import Dataset, fixed_rows
from modelpool.runtime.tools.training.learner import Learner, Placement
from modelpool.runtime.tools.training.objectives import Objective, objective_for

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")


def _training() -> AbstractContextManager[None]:
    return failing_as(ConflictError, "onert can't train the model")


def _first_trained(operators: list[str], layers: int | None) -> int:
    places = [index for index, name in enumerate(operators) if name in _LAYERS]
    if not places:
        raise ConflictError("the model has no dense or convolution layer that can be trained")
    if (layers or 0) > len(places):
        raise InvalidInputError(f"{layers} layers were asked for, but only {len(places)} can be trained")
    return places[-(layers or 0)]


def describe(path: Path, layers: int | None) -> list[tuple[str, list[Placement]]]:
    with loading("onert"):
        model = model_file.parse(path.read_bytes())
    operators, graph = [one.operator_name for one in model_file.operators(model)], model.subgraphs[0]
    first, lines = _first_trained(operators, layers), []
    for index, name in enumerate(operators):
        trained = graph.operators[index].inputs[1:] if index >= first and name in _LAYERS else ()
        weights = sum(int(np.prod(graph.tensors[tensor].shape)) for tensor in trained if tensor >= 0)
        lines.append(Placement(index, name, "onert", name.lower() if index >= first else None, weights))
    stop = f"training stops at operator {first - 1}, {operators[first - 1]}"
    return [(stop if first else "training reaches the model's inputs", lines)]


def open_learner(path: Path, options: TrainingOptions, cpus: int) -> Learner:
    os.environ["NUM_THREADS"] = str(cpus)
    return CircleLearner(path, options)


class CircleLearner:
    def __init__(self, path: Path, options: TrainingOptions) -> None:
        self._suffix, self._has_learnt = path.suffix.lower(), False
        with loading("onert"):
            self._kept = path.read_bytes()
            parsed = model_file.parse(self._kept)
            self._trainer = train.session(str(path))
        self.method, self._batch_size = model_file.describe(parsed), options.batch_size
        if options.output not in (None, *self.method.output_names):
            raise InvalidInputError(unknown("output", str(options.output), self.method.output_names))
        specs = (*self.method.inputs, *self.method.outputs)
        if len(self.method.outputs) != 1 or (fixed_rows(self.method) or 1) != 1 or not all(one.shape for one in specs):
            raise ConflictError("onert trains only a model with one output, and a first axis of 1 or of any size")
        operators = [one.operator_name for one in model_file.operators(parsed)]
        self._ends_in = operators[-1]
        self._optimizer = (train.optimizer.Adam if options.optimizer == "adam" else train.optimizer.SGD)(
            options.learning_rate
        )
        self._optimizer.nums_trainable_ops = len(operators) - _first_trained(operators, options.layers)

    def accept(self, data: Dataset) -> Objective:
        self._data, self._shape = data, (self.method.outputs[0].shape or ())[1:]
        self._objective = objective_for(data, self._shape, None, None)
        if data.has_labels and (self._objective.link != "softmax" or self._ends_in == "LOGISTIC"):
            raise InvalidInputError('onert has no cross-entropy for a sigmoid, so the data must have "targets"')
        self._batch_size = min(self._batch_size, len(data))
        with _training():
            # Its cross-entropy applies a softmax unless the model ends in one.
            loss = "categorical_crossentropy" if data.has_labels else "mean_squared_error"
            self._trainer.compile(self._optimizer, loss, batch_size=self._batch_size)
        return self._objective

    def prepare(self) -> Iterator[int]:
        yield len(self._data)

    def learn(self, rows: Array) -> float:
        batch = np.resize(rows, self._batch_size)  # onert's batches have one size, so a short one repeats its rows
        inputs = [self._data.inputs[spec.name][batch] for spec in self.method.inputs]
        expected = self._objective.expected[batch].astype(np.float32).reshape(-1, *self._shape)
        self._has_learnt = True
        with _training():
            return float(self._trainer.train_step(inputs, [expected])["loss"][0])

    def outputs(self, rows: Array) -> Array:
        """From the exported file, since the trainer never fills in its own outputs."""
        inputs = [self._data.inputs[spec.name] for spec in self.method.inputs]
        with self._exported() as path, _training():
            session = Session(str(path))
            output = np.concatenate([session.run([array[[row]] for array in inputs])[0] for row in rows])
        if self._data.has_labels and self._ends_in == "SOFTMAX":
            output = np.log(np.maximum(output, np.finfo(np.float32).tiny))
        return output

    def keep(self) -> None:
        with self._exported() as path:
            self._kept = path.read_bytes()

    def export(self) -> bytes:
        return self._kept

    @contextmanager
    def _exported(self) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile(prefix="modelpool-", suffix=self._suffix) as file:
            with _training():
                if self._has_learnt:
                    self._trainer.session.train_export_circle(f"/dev/fd/{file.fileno()}")  # it garbles a longer path
                else:  # it exports only after a step
                    Path(file.name).write_bytes(self._kept)
            yield Path(file.name)
