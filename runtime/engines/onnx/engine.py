"""Runs ONNX models. One session serves every clone, so the weights are in memory once."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from modelpool.runtime.engines.contract import LoadOptions, Model, Runner
from modelpool.runtime.engines.onnx import graph
from modelpool.runtime.engines.onnx.faults import load_error, run_error
from modelpool.runtime.engines.onnx.sessions import open_session
from modelpool.runtime.engines.onnx.signature import describe
from modelpool.runtime.errors import LoadError
from modelpool.runtime.phases import Phases
from modelpool.runtime.specs import MethodSpec, Values, numpy_dtype

_ONNX_BFLOAT16 = 16


def load(source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
    with phases("verify"):
        parsed = graph.parse(source)
        if options.verification == "full":
            _check_fully(source)
    try:
        with phases("optimise"):
            session = open_session(source, options)
    except Exception as error:
        raise load_error(error) from error
    with phases("prepare"):
        return OnnxModel(session, parsed.graph)


def _check_fully(source: Path | bytes) -> None:
    import onnx

    try:
        onnx.checker.check_model(source, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise LoadError(f"it fails full verification: {' '.join(str(error).split())}") from error


class OnnxModel(Model):
    def __init__(self, session: Any, parsed_graph: Any) -> None:
        self.session = session
        self.method = describe(session, parsed_graph)
        self.methods = {self.method.name: self.method}
        self.properties = _properties(session.get_modelmeta())
        takes_text = any(spec.dtype == "string" or spec.kind != "tensor" for spec in self.method.inputs)
        self.bounded_cost = graph.has_bounded_cost(parsed_graph) and not takes_text

    def runner(self) -> Runner:
        return OnnxRunner(self)


def _properties(meta: Any) -> dict[str, str]:
    standard = {"producer": meta.producer_name, "description": meta.description}
    return {key: value for key, value in standard.items() if value} | dict(meta.custom_metadata_map)


class OnnxRunner(Runner):
    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._options = ort.RunOptions()
        specs = (*model.method.inputs, *model.method.outputs)
        self._uses_bfloat16 = any(spec.dtype == "bfloat16" for spec in specs)

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        return self._run(self._model.session, inputs, outputs)

    def _run(self, session: Any, inputs: Values, outputs: Sequence[str]) -> Values:
        self._options.terminate = False  # it stays set after an interrupt
        try:
            if self._uses_bfloat16:
                return _run_with_bfloat16(session, self._model.method, inputs, outputs, self._options)
            results = session.run(outputs, inputs, self._options)
        except Exception as error:
            raise run_error(error) from error
        return {name: _detach(result) for name, result in zip(outputs, results, strict=True)}

    def interrupt(self) -> None:
        self._options.terminate = True


def _detach(result: Any) -> Any:
    """A result left in the engine's arena would keep its whole region from being freed."""
    if isinstance(result, np.ndarray):
        return result.copy()
    if isinstance(result, list) and result and isinstance(result[0], np.ndarray):
        return [item.copy() for item in result]
    return result


def _run_with_bfloat16(
    session: Any, method: MethodSpec, inputs: Values, outputs: Sequence[str], options: Any
) -> Values:
    """The Python binding converts no bfloat16 arrays, so they cross as raw bits."""
    bfloat16 = numpy_dtype("bfloat16")
    feed = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
        if array.dtype == bfloat16
        else ort.OrtValue.ortvalue_from_numpy(array)
        for name, array in inputs.items()
    }
    results = {}
    for name, value in zip(outputs, session.run_with_ort_values(outputs, feed, options), strict=True):
        if method.output(name).dtype == "bfloat16":
            results[name] = np.empty(value.shape(), bfloat16)
            ctypes.memmove(results[name].ctypes.data, value.data_ptr(), results[name].nbytes)
        else:
            results[name] = _detach(value.numpy())
    return results
