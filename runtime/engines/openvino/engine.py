"""Runs a model on OpenVINO's CPU plugin."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import openvino

from modelpool.runtime.core.errors import InvalidInputError, LoadError, quote
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines import companions
from modelpool.runtime.engines.contract import EngineState, LoadOptions, Model, WorkerModel
from modelpool.runtime.engines.faults import loading, running
from modelpool.runtime.engines.onnx import graph
from modelpool.runtime.engines.openvino import guards
from modelpool.runtime.engines.openvino.steps import find_crossing

_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
# float64 is left out, since the plugin would compute it in float32.
_DTYPES = {"f32": "float32", "f16": "float16", "boolean": "bool"} | {
    f"{letter}{bits}": f"{kind}{bits}" for letter, kind in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)
}
_NARROWED, _INT32 = ("int64", "uint64", "uint32"), np.iinfo(np.int32)
_NOT_STEPS = ("Input", "Output", "Const")


def load(source: Path, options: LoadOptions, phases: Phases) -> Model:
    with loading("OpenVINO"):
        with phases("verify"):
            weights = _checked_weights(source) if source.suffix.lower() == ".xml" else ""
        with phases("optimise"):
            return OpenVinoModel(source, weights, options)


def _checked_weights(source: Path) -> Path:
    (weights,) = companions(source)
    places = ElementTree.parse(source).iterfind(".//layer[@type='Const']/data")
    expected = max((int(place.attrib["offset"]) + int(place.attrib["size"]) for place in places), default=0)
    if (size := weights.stat().st_size) != expected:
        raise LoadError(f"{weights.name} is cut short, or another model's: expected {expected} bytes, got {size}")
    return weights


class OpenVinoModel(WorkerModel):
    def __init__(self, source: Path, weights: Path | str, options: LoadOptions) -> None:
        self._core = openvino.Core()
        if options.precision == "bfloat16" and "BF16" not in self._core.get_property(
            "CPU", "OPTIMIZATION_CAPABILITIES"
        ):
            raise LoadError("this CPU has no bfloat16 instructions; remove precision from the settings file")
        self._config = {
            # Left to itself it picks bfloat16 where it can, and quantises the activations of compressed models.
            "INFERENCE_PRECISION_HINT": _PRECISIONS[options.precision],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": options.threads,
            "NUM_STREAMS": 1,
            "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same core
        }
        self._model = model = self._core.read_model(str(source), str(weights))
        # Its reader renames the ports that an Identity or a Dropout joins.
        names = _port_names(model) if weights else graph.port_names(graph.parse(source).graph)
        self._method = MethodSpec(DEFAULT_METHOD, _specs(model.inputs, names[0]), _specs(model.outputs, names[1]))
        self._check_shapes, self._guarded = guards.shape_check(model), model.clone()
        self._problems = guards.add_checks(self._guarded, is_onnx=not weights)
        self._start()
        self.methods = {DEFAULT_METHOD: replace(self._method, keeps_state=bool(self._request.query_state()))}

    def new_state(self) -> EngineState:
        request = self._compiled.create_infer_request()
        return EngineState(
            lambda _, inputs, outputs: self._run(request, inputs, outputs),
            lambda: sum(variable.state.byte_size for variable in request.query_state()),
        )

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        return self._run(self._request, inputs, outputs)

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """The counters are means over a compiled model's life, so a new one's first two give the warm run's times."""
        compiled = self._compile(self._guarded, PERF_COUNT=True)
        request = compiled.create_infer_request()
        self._run(request, inputs, outputs)
        first = _mean_microseconds(request)
        results = self._run(request, inputs, outputs)
        means = _mean_microseconds(request)
        steps = [step for step in _steps(compiled) if step.node_name in means]
        return results, Profile.end_to_end(
            steps, [max(0, 2 * means[one.node_name] - first[one.node_name]) for one in steps]
        )

    def plan(self, method: str) -> list[Operator]:
        return _steps(self._compiled)

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        with running():
            return find_crossing(self._model.clone(), self._compile, self._checked(fewer), self._checked(more))

    def shrink(self) -> None:
        if not self.methods[DEFAULT_METHOD].keeps_state:
            self._compiled.release_memory()
        self._request = self._compiled.create_infer_request()  # the old one holds the last run's tensors

    def _start(self) -> None:
        self._compiled = self._compile(self._guarded)
        self._request = self._compiled.create_infer_request()

    def _compile(self, model: Any, **config: Any) -> Any:
        return self._core.compile_model(model, "CPU", self._config | config)

    def _checked(self, inputs: Values) -> list[Array]:
        arrays = [np.require(inputs[spec.name], requirements="W") for spec in self._method.inputs]
        for spec, array in zip(self._method.inputs, arrays, strict=True):
            if spec.dtype in _NARROWED and array.size and not _INT32.min <= array.min() <= array.max() <= _INT32.max:
                raise spec.invalid(
                    "OpenVINO computes integers in 32 bits, and a value doesn't fit; serve it on ONNX Runtime"
                )
        self._check_shapes(tuple(array.shape for array in arrays))
        return arrays

    def _run(self, request: Any, inputs: Values, outputs: Sequence[str]) -> Values:
        with running():
            arrays = self._checked(inputs)
            try:
                request.start_async(arrays, share_inputs=True)  # on one thread, `infer` swallows the plugin's errors
                request.wait()
            except RuntimeError:
                self._start()  # the compiled model remembers the shapes that failed, and would skip work for them
                raise
        results = request.output_tensors
        for index, problem in enumerate(self._problems, len(self._method.outputs)):
            if results[index].data:
                raise InvalidInputError(f"the model rejected the input: {problem}")
        return {
            name: results[index].data.copy() for index, name in enumerate(self._method.output_names) if name in outputs
        }


def _port_names(model: Any) -> tuple[list[str], list[str]]:
    inputs, outputs = (
        [port.get_any_name() if port.names else f"{role}_{index}" for index, port in enumerate(ports)]
        for role, ports in (("input", model.inputs), ("output", model.outputs))
    )
    return inputs, outputs


def _specs(ports: Sequence[Any], names: Sequence[str]) -> tuple[TensorSpec, ...]:
    specs = []
    for port, name in zip(ports, names, strict=True):
        kind = port.element_type.get_type_name()
        if kind not in _DTYPES:
            raise LoadError(f"{quote(name)} has the type {kind}, which can't be run exactly on OpenVINO")
        spec = TensorSpec(name, _DTYPES[kind], None)
        if port.partial_shape.rank.is_static:
            spec = replace(
                spec, shape=tuple(axis.get_length() if axis.is_static else -1 for axis in port.partial_shape)
            )
        specs.append(spec)
    return tuple(specs)


def _steps(compiled: Any) -> list[Operator]:
    steps = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = {key: fact.value for key, fact in node.rt_info.items()}
        if facts["layerType"] not in _NOT_STEPS:
            details = {
                "kernel": facts["primitiveType"],
                "precision": facts["runtimePrecision"],
                "fuses": facts["originalLayersNames"],
            }
            steps[int(facts["execOrder"])] = Operator(
                facts["layerType"],
                node.get_friendly_name(),
                preferred_compute_unit="cpu",
                supported_compute_units=["cpu"],
                metadata=details,
            )
    return [steps[order] for order in sorted(steps)]


def _mean_microseconds(request: Any) -> dict[str | None, float]:
    return {counter.node_name: counter.real_time.total_seconds() * 1e6 for counter in request.profiling_info}
