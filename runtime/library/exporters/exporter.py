"""Writes a model's ONNX graph, and checks it against the original."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
import transformers

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec, Values
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.library.exporters import dual_encoders
from modelpool.runtime.library.exporters.original import Network, Original
from modelpool.runtime.sources.pretrained import (
    DUAL_ENCODERS,
    EXPORT_RECORD,
    GRAPHS,
    architecture_in,
    needs_whole_export,
)
from modelpool.runtime.tasks.multimodal import NOTHING
from modelpool.runtime.tasks.reading import find_task
from modelpool.runtime.tasks.task import Task

_TOLERANCE = 1e-4  # of an output's largest value, or absolute below 1


class Exporter:
    def __init__(self, source: Path, target: Path) -> None:
        self._folder, self._graph, self._largest = target, target / GRAPHS[0], 0.0
        family = "sentence_chains" if needs_whole_export(source) else "transformers_models"
        family = "dual_encoders" if architecture_in(target) in DUAL_ENCODERS else family
        with failing_as(LoadError, "its library can't load it"):
            self._original: Original = import_module(f"{__package__}.{family}").open_original(source, target)

    def write(self) -> None:
        networks = self._original.networks
        paths = [self._graph] if len(networks) == 1 else [self._folder / "text.onnx", self._folder / "image.onnx"]
        with failing_as(LoadError, "torch can't export it"):
            for network, path in zip(networks, paths, strict=True):
                first = network.samples[0]
                program = torch.onnx.export(
                    _PositionalModel(network).eval(),
                    tuple(first.values()),
                    input_names=list(first),
                    output_names=network.outputs,
                    dynamic_shapes=(tuple({0: "batch"} | network.axes for _ in first),),
                    verbose=False,
                )
                program.save(path, external_data=True)
            if len(paths) > 1:
                dual_encoders.join(paths[0], paths[1], self._graph)

    def check(self) -> float:
        """The largest difference from the original, which is also recorded beside the graph."""
        options = ort.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        with failing_as(LoadError, "the exported graph doesn't run"), torch.no_grad():
            self._session = ort.InferenceSession(self._graph, options, providers=["CPUExecutionProvider"])
            for network in self._original.networks:
                for sample in network.samples:
                    expected, shape = network.call(**sample), list(next(iter(sample.values())).shape)
                    for name, answer in self._run({name: one.numpy() for name, one in sample.items()}).items():
                        self._compare(answer, expected[name].numpy(), f"{quote(name)} at the shape {shape}")
            self._write_record()
            task = self._task() if self._original.answers else None
            for row, expected in self._original.answers:
                assert task is not None
                inputs = {name: np.array([value], object) for name, value in row.items()}
                (answer,) = task.run_row(self._run, inputs, {}).values()
                self._compare(answer, expected, f"answer to {quote(row.get('text', 'an image'))}")
        self._write_record()
        return self._largest

    def _run(self, inputs: Values) -> Values:
        given, names = NOTHING | inputs, [one.name for one in self._session.get_outputs()]
        results = self._session.run(names, {one.name: given[one.name] for one in self._session.get_inputs()})
        return dict(zip(names, results, strict=True))

    def _task(self) -> Task:
        inputs, outputs = (
            tuple(TensorSpec(one.name, "float32" if "float" in one.type else "int64", None) for one in tensors)
            for tensors in (self._session.get_inputs(), self._session.get_outputs())
        )
        task = find_task(self._folder, TaskSettings(), MethodSpec(DEFAULT_METHOD, inputs, outputs), self._run)
        if not isinstance(task, Task):
            raise LoadError(str(task))
        return task

    def _compare(self, answer: Any, expected: Any, what: str) -> None:
        difference = float(np.abs(answer - expected).max()) if answer.shape == expected.shape else np.inf
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise LoadError(f"the exported {what} is off by {difference:.1e}")
        self._largest = max(self._largest, difference)

    def _write_record(self) -> None:
        record = {"torch": torch.__version__, "transformers": transformers.__version__}
        record |= {"largest_difference": self._largest, **self._original.record}
        (self._folder / EXPORT_RECORD).write_text(json.dumps(record))


class _PositionalModel(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._network = network.module, network

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        answer = self._network.call(**dict(zip(self._network.samples[0], tensors, strict=True)))
        return tuple(answer[name] for name in self._network.outputs)
