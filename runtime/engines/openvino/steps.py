"""An OpenVINO graph's steps, and every value between them, for finding one that crosses rows."""

from collections.abc import Callable, Sequence
from typing import Any

from openvino import opset13 as ops

from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.engines.crossings import EVERY_AXIS, Step, first_crossing

_AXIS_IN_AN_ATTRIBUTE = ("Softmax", "LogSoftmax", "TopK", "GatherElements")
_AXES_IN_AN_INPUT = {"CumSum": 1, "MVN": 1, "NormalizeL2": 1, "Gather": 2, "Roll": 2, "ScatterElementsUpdate": 3}
_OPAQUE = ("If", "Loop", "TensorIterator", "NonZero", "Unique", "NonMaxSuppression")


def find_crossing(model: Any, compile: Callable[[Any], Any], fewer: list[Array], more: list[Array]) -> str | None:
    """Adds an output to `model` for every value between its steps, so callers pass a clone."""
    nodes = [node for node in model.get_ordered_ops() if node.get_type_name() not in ("Result", "ShapeOf")]
    inputs = [_name(port) for port in model.inputs]
    varying, ports = set(inputs), []
    for node in nodes:
        if not varying.isdisjoint(map(_name, node.input_values())):
            ports += [port for port in node.outputs() if port.get_target_inputs()]
            varying.update(map(_name, node.outputs()))
    steps, first = [*map(_step, nodes)], len(model.outputs)
    model.add_results([ops.result(port) for port in ports])
    request = compile(model).create_infer_request()

    def values(arrays: list[Array]) -> Values:
        results = request.infer([array.copy() for array in arrays])
        inner = {_name(port): results[index] for index, port in enumerate(ports, first)}
        return dict(zip(inputs, arrays, strict=True)) | inner

    return first_crossing(steps, inputs, values(fewer), values(more))


def _name(port: Any) -> str:
    return f"{port.node.get_name()}:{port.index}"


def _step(node: Any) -> Step:
    kind, inputs = node.get_type_name(), [*map(_name, node.input_values())]
    indices = inputs[1] if kind.startswith(("Gather", "Scatter")) else None
    return Step(kind, node.get_friendly_name(), inputs, [*map(_name, node.outputs())], _along(node), indices)


def _along(node: Any) -> Sequence[int]:
    if (kind := node.get_type_name()) in _AXIS_IN_AN_ATTRIBUTE:
        return [node.get_attributes()["axis"]]
    if _AXES_IN_AN_INPUT.get(kind, node.get_input_size()) < node.get_input_size():
        source = node.input_value(_AXES_IN_AN_INPUT[kind]).node
        return source.data.ravel().tolist() if source.get_type_name() == "Constant" else ()
    return EVERY_AXIS if kind in _OPAQUE else ()
