"""Trains an ONNX model: the trunk on the engine, and the tail in numpy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelpool.runtime.core.errors import ConflictError, InvalidInputError
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.releases.training_records import TrainingOptions
from modelpool.runtime.tools.training.data import Dataset, check_finite
from modelpool.runtime.tools.training.graph import Graph
from modelpool.runtime.tools.training.learner import Learner, Placement
from modelpool.runtime.tools.training.objectives import Objective, objective_for
from modelpool.runtime.tools.training.optimizers import Adam, Sgd
from modelpool.runtime.tools.training.plan import Plan, choose_plan, plans
from modelpool.runtime.tools.training.tail import Tail, Weights
from modelpool.runtime.tools.training.trunk import Trunk

_ROWS_AT_ONCE = 256
_TOLERANCE = 1e-3


def describe(path: Path, layers: int | None) -> list[tuple[str, list[Placement]]]:
    graph = Graph(path)

    def placement(plan: Plan, index: int, operator: str) -> Placement:
        if (step := plan.steps.get(index)) is None:
            return Placement(index, operator, "onnxruntime")
        return Placement(index, operator, "numpy", step.rule.name, sum(step.constants[at].size for at in step.trained))

    found = plans(graph, layers, None)
    return [
        (plan.stop, [placement(plan, index, node.op_type) for index, node in enumerate(graph.nodes)])
        for plan in [plan for plan in found if plan.layers] or found[:1]
    ]


def open_learner(path: Path, options: TrainingOptions, cpus: int) -> Learner:
    return OnnxLearner(Graph(path), options, cpus)


class OnnxLearner:
    def __init__(self, graph: Graph, options: TrainingOptions, cpus: int) -> None:
        self._graph = graph
        self._plan = choose_plan(graph, options.layers, options.output)
        self._trunk = Trunk(graph, self._plan, cpus)
        self._tail = Tail(self._plan.steps.values())
        self._optimizer = (Adam if options.optimizer == "adam" else Sgd)(self._tail.weights, options.learning_rate)
        self._features: Values = {}
        self._kept: Weights = {}
        self.method = self._trunk.method

    def accept(self, data: Dataset) -> Objective:
        head, first = self._plan.head, self._trunk.run_first(data)
        if head.classes and not data.has_labels:
            raise InvalidInputError('the model is a classifier, so the data must have "labels", not "targets"')
        if data.has_labels and self._plan.hides_its_logits:
            raise InvalidInputError(
                'the output is neither logits nor plain probabilities, so the data must have "targets"'
            )
        for step in self._plan.steps.values():
            step.attributes["row_shape"] = first[step.output].shape[1:]
        self._data, self._end = data, head.logits if data.has_labels else head.scores
        self._objective = objective_for(data, first[self._end].shape[1:], head.link, head.classes)
        for name in (*self._plan.features, self._end):
            self._features[name] = np.empty((len(data), *first[name].shape[1:]), first[name].dtype)
        return self._objective

    def prepare(self) -> Iterator[int]:
        yield from self._trunk.run_all(self._data, self._features)
        del self._data
        for array in self._features.values():
            check_finite("the model's own result", array)
        # Training on arithmetic that differs from the engine's would give a wrong model.
        expected = self._features.pop(self._end)
        got = self.outputs(np.arange(len(expected)))
        if got.shape != expected.shape or abs(got - expected).max() > _TOLERANCE * abs(expected).max():
            raise ConflictError("the model can't be trained: its last layers mix rows, or use an unsupported form")

    def learn(self, rows: Array) -> float:
        values = self._forward(rows)
        loss, gradient = self._objective.loss(values[self._end], rows)
        self._optimizer.step(self._tail.backward(values, self._end, gradient))
        return loss

    def outputs(self, rows: Array) -> Array:
        starts = range(0, len(rows), _ROWS_AT_ONCE)
        return np.concatenate([self._forward(rows[start : start + _ROWS_AT_ONCE])[self._end] for start in starts])

    def keep(self) -> None:
        self._kept = {key: array.copy() for key, array in self._tail.weights.items()}

    def export(self) -> bytes:
        return self._graph.with_weights(self._kept)

    def _forward(self, rows: Array) -> Values:
        return self._tail.forward({name: array[rows] for name, array in self._features.items()})
