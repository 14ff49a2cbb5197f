"""Runs the frozen operators on the engine, once for each row, and keeps only what the tail reads."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import onnx

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, quote
from modelpool.runtime.core.specs import Values
from modelpool.runtime.library.load import load
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.tools.training.data import Dataset, fixed_rows
from modelpool.runtime.tools.training.graph import Graph, set_attribute
from modelpool.runtime.tools.training.plan import Plan

# A run's activations grow with its input, so runs stay small.
_MOST_BYTES_IN_A_RUN = 2**20
_MOST_ROWS_IN_A_RUN = 32


class Trunk:
    """The frozen part of a model, loaded on the engine. `run_all` closes it when it ends."""

    def __init__(self, graph: Graph, plan: Plan, cpus: int) -> None:
        self._cpus = cpus
        self._program = load(_with_tail_exposed(graph, plan))
        self.method = self._program.method()

    def run_first(self, data: Dataset) -> Values:
        """The features and every value of the tail, for the first few rows."""
        with self._program.predictor() as predictor:
            return predictor.run({name: array[: self._rows_in_a_run(data)] for name, array in data.inputs.items()})

    def run_all(self, data: Dataset, kept: Values) -> Iterator[int]:
        """Fills the arrays of `kept`, by name, for every row, and yields how many rows are done."""
        size, names = self._rows_in_a_run(data), list(kept)
        idle = SimpleQueue[Predictor]()

        def run(start: int) -> int:
            # The last run overlaps the one before, since the model may take only this many rows.
            rows, predictor = slice(min(start, len(data) - size), start + size), idle.get()
            try:
                results = predictor.run({name: array[rows] for name, array in data.inputs.items()}, outputs=names)
            finally:
                idle.put(predictor)
            for name, result in results.items():
                if result.shape != kept[name][rows].shape:
                    raise ConflictError(f"the model can't be trained: its value {quote(name)} is not laid out by row")
                kept[name][rows] = result
            return min(start + size, len(data))

        with self._program, ThreadPoolExecutor(self._cpus) as threads:
            for _ in range(self._cpus):
                idle.put(self._program.predictor())
            yield from threads.map(run, range(0, len(data), size))

    def _rows_in_a_run(self, data: Dataset) -> int:
        if fixed := fixed_rows(self.method):
            if fixed > len(data):
                raise InvalidInputError(f"the model takes {fixed} rows in each run, but the data has {len(data)}")
            return fixed
        row_bytes = sum(array[:1].nbytes for array in data.inputs.values()) or 1
        return max(1, min(len(data), _MOST_ROWS_IN_A_RUN, _MOST_BYTES_IN_A_RUN // row_bytes))


def _with_tail_exposed(graph: Graph, plan: Plan) -> bytes:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.output[:]
    for name in (*plan.features, *(step.output for step in plan.steps.values())):
        model.graph.output.add().name = name
    for index in plan.steps:
        if (node := model.graph.node[index]).op_type == "LinearClassifier":
            set_attribute(node, "post_transform", "NONE")
    return bytes(model.SerializeToString())
