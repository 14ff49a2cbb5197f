"""Runs PyTorch's exported programs."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as trees

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec, Values, checked_dtype
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import EngineState, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.crossings import first_crossing
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.torch import graph
from modelpool.runtime.engines.torch_values import SCALAR_TYPES, to_array, to_scalar, to_tensor

_SYMBOL_TYPES = {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: "float64"}
_KEPT_IN_TRAINING = ("num_batches_tracked", "running_mean", "running_var")
_UNITS = {"cpu": "cpu", "cuda": "gpu"}


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise LoadError('device = "cuda" needs a GPU and a CUDA build of torch, and one of them is missing')
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.allow_tf32 = False  # it would lower the precision unasked
    with loading("PyTorch"):
        with phases("map_weights"):
            program = move_to_device_pass(torch.export.load(io.BytesIO(source.read_bytes())), options.device)
        with phases("prepare"):
            return TorchModel(program, options.device)


class TorchModel(WorkerModel):
    def __init__(self, program: Any, device: str) -> None:
        self._module, self._device, self._layout = program.module(), device, program.call_spec.in_spec
        graph.inline_no_grad(self._module)
        changed = dict.fromkeys(graph.changed_weights(self._module))
        if name := next((name for name in changed if name.endswith(_KEPT_IN_TRAINING)), None):
            raise LoadError(f"each run changes its buffer {quote(name)}, as in training; was it exported in eval mode?")
        self._buffers: list[Any] = [reduce(getattr, name.split("."), self._module) for name in changed]
        self._first_state = [buffer.data.clone() for buffer in self._buffers]
        self._generators = self._generator_states()
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        inputs = [one.arg.name for one in signature.input_specs if one.kind.name == "USER_INPUT"]
        results = [one.arg for one in signature.output_specs if one.kind.name == "USER_OUTPUT"]
        outputs = [getattr(result, "value", examples.get(result.name)) for result in results]
        names = _output_names(program.call_spec.out_spec)
        self._arguments = [_spec(name, examples[name], program.range_constraints) for name in inputs]
        self._tensors = {name for name in inputs if isinstance(examples[name], torch.Tensor)}
        self._results = [_spec(name, value, {}) for name, value in zip(names, outputs, strict=True)]
        method = MethodSpec(DEFAULT_METHOD, tuple(filter(None, self._arguments)), tuple(filter(None, self._results)))
        self.methods = {method.name: replace(method, keeps_state=bool(changed))}

    def new_state(self) -> EngineState:
        own = [tensor.clone() for tensor in self._first_state]

        def swap() -> None:
            for at, buffer in enumerate(self._buffers):
                buffer.data, own[at] = own[at], buffer.data

        def run(method: str, inputs: Values, outputs: Sequence[str]) -> Values:
            swap()
            try:
                return self.run(method, inputs, outputs)
            finally:
                swap()

        return EngineState(run, lambda: sum(tensor.nbytes for tensor in own))

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        arguments, keywords = trees.tree_unflatten(self._in_order(inputs), self._layout)
        with running(), torch.inference_mode():
            results = zip(self._results, trees.tree_leaves(self._module(*arguments, **keywords)), strict=True)
            return {spec.name: to_array(spec, value) for spec, value in results if spec and spec.name in outputs}

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        for buffer, first in zip(self._buffers, self._first_state, strict=True):
            buffer.data = first.clone()
        # A model may write to its inputs.
        self.run(method, {name: array.copy() for name, array in inputs.items()}, outputs)
        with torch.profiler.profile(record_shapes=True) as profiler, torch.profiler.record_function("run"):
            results = self.run(method, inputs, outputs)
        run = next(event for event in profiler.events() if event.name == "run")
        events = [event for event in run.cpu_children if "::" in event.name]
        operators = [self._operator(event.name, input_shapes=event.input_shapes) for event in events]
        if self._device == "cuda":  # the host's times are only those of the launches
            return results, Profile.end_to_end(operators, [event.device_time_total for event in events])
        begun = run.time_range.start
        timed = [
            replace(operator, start_us=event.time_range.start - begun, end_us=event.time_range.end - begun)
            for operator, event in zip(operators, events, strict=True)
        ]
        return results, Profile(timed, run.time_range.elapsed_us())

    def plan(self, method: str) -> list[Operator]:
        nodes = (node for node in self._module.graph.nodes if hasattr(node.target, "_schema"))
        return [replace(self._operator(node.target._schema.name), output_names=[node.name]) for node in nodes]

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        with running(), torch.inference_mode():
            runs = [graph.every_value(self._module, self._in_order(inputs)) for inputs in (fewer, more)]
            given = [node.name for node in self._module.graph.find_nodes(op="placeholder") if node.name in runs[0]]
            return first_crossing(graph.steps(self._module), given, *runs)

    def draws_at_random(self, method: str) -> bool:
        return self._generator_states() != self._generators

    def shrink(self) -> None:
        torch.cuda.empty_cache()

    def _generator_states(self) -> list[bytes]:
        on_device = torch.cuda.get_rng_state_all() if self._device == "cuda" else []
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_device)]

    def _in_order(self, inputs: Values) -> list[Any]:
        return [spec and self._argument(spec, inputs[spec.name]) for spec in self._arguments]

    def _argument(self, spec: TensorSpec, array: Any) -> Any:
        return to_tensor(array).to(self._device) if spec.name in self._tensors else to_scalar(spec, array)

    def _operator(self, name: str, **metadata: Any) -> Operator:
        return Operator(name, preferred_compute_unit=_UNITS[self._device], metadata=metadata)


def _output_names(layout: Any) -> list[str]:
    """A dictionary's keys where the model returns one, and otherwise positions."""
    leaves, _ = trees.tree_flatten_with_path(trees.tree_unflatten(range(layout.num_leaves), layout))
    paths = [[getattr(step, "key", getattr(step, "name", step)) for step in path] for path, _ in leaves]
    return [
        ".".join(str(getattr(step, "idx", step)) for step in path)
        if any(isinstance(step, str) for step in path)
        else f"output_{index}"
        for index, path in enumerate(paths)
    ]


def _spec(name: str, example: Any, ranges: dict[Any, Any]) -> TensorSpec | None:
    if example is None:
        return None
    if type(example) in SCALAR_TYPES:
        return TensorSpec(name, SCALAR_TYPES[type(example)], (), constant=example)
    if type(example) in _SYMBOL_TYPES:
        return TensorSpec(name, _SYMBOL_TYPES[type(example)], ())
    sizes = [size if isinstance(size, int) else size.node.expr for size in example.shape]
    shape = tuple(size if isinstance(size, int) else -1 for size in sizes)
    axes = tuple(None if isinstance(size, int) else str(size) for size in sizes)
    bounds = tuple(
        int(ranges[size].upper) if size in ranges and ranges[size].upper.is_Integer else -1 for size in sizes
    )
    dtype = checked_dtype(name, str(example.dtype).removeprefix("torch."))
    return TensorSpec(name, dtype, shape, axes, max_shape=bounds if max(bounds, default=-1) >= 0 else None)
