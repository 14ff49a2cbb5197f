"""Makes a run fail where it would divide the smallest integer by -1, which otherwise ends the process.

ONNX Runtime checks for a divisor of zero itself, and its Mod has no such fault.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from modelpool.runtime.core.specs import Array
from modelpool.runtime.engines.onnx.graph import parse, subgraphs

_MARK = "modelpool.overflow_check"
_INT32, _INT64 = 6, 7
_WIDE = {_INT32: "<i4", _INT64: "<i8"}  # narrower integers are divided as 32-bit ones, so they can't trap
_Safety: TypeAlias = Literal["other type", "not negative", "not -1"] | None
"""Why a value is safe to divide by, if it is."""
# Their results have their inputs' type, and are not negative if none of those is.
_OF_ALL_INPUTS = {"Div", "Mod", "Concat", "Max", "Min", "Clip"}
_OF_FIRST_INPUT = {"Identity", "Gather", "Slice", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Split"}
# Their results have their inputs' type, but can wrap round to -1, even for sizes: an empty tensor can have huge ones.
_CAN_WRAP = {"Add", "Mul", "ReduceProd"}
_ALWAYS: dict[str, _Safety] = {"Shape": "not negative", "Size": "not negative", "Sqrt": "other type"}


def is_check(text: str) -> bool:
    """Whether a node's name, or an error, is one of the added nodes'."""
    return _MARK in text


def with_checks(source: Path | bytes) -> bytes | None:
    """The model with a check before each division that could trap. None if it has none."""
    model = parse(source)
    if not any(_unsafe_divisions(model.graph, {}, model)):  # most models end here, and never import onnx
        return None
    import onnx

    # Types only spare needless checks, and ONNX Runtime loads some models that onnx can't follow.
    with suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    # A function's division is found once for each call.
    found = {id(node): (body, node) for body, node in _unsafe_divisions(model.graph, {}, model)}
    for number, (body, node) in enumerate(found.values()):
        at = next(at for at, one in enumerate(body.node) if one is node)
        for added in reversed(nodes := _check(node, f"{_MARK}.{number}.")):
            body.node.insert(at, added)
        node.input[0] = nodes[-1].output[0]
    return model.SerializeToString() if found else None


def _unsafe_divisions(body: Any, outer: Mapping[str, _Safety], model: Any) -> Iterator[tuple[Any, Any]]:
    """Each division that could overflow, and the graph or function that holds it."""
    safety, declared = dict(outer), [*body.value_info]
    if body.DESCRIPTOR.name == "GraphProto":
        safety |= {tensor.name: _of_tensor(tensor) for tensor in body.initializer}
        safety |= {value.name: None for value in body.input}  # a caller can replace an input's initializer
        declared += [*body.input, *body.output]
    typed = {value.name for value in declared if value.type.tensor_type.elem_type not in (0, *_WIDE)}
    safety |= dict.fromkeys(typed, "other type")
    for node in body.node:
        given = [safety.get(name) for name in node.input]
        is_standard = node.domain in ("", "ai.onnx")
        if is_standard and node.op_type == "Div" and given[1:] == [None] and given[0] != "other type":
            yield body, node
        for inner in subgraphs(node):
            yield from _unsafe_divisions(inner, safety, model)
        for function in model.functions:
            if (function.domain, function.name, function.overload) == (node.domain, node.op_type, node.overload):
                yield from _unsafe_divisions(function, dict(zip(function.input, given, strict=False)), model)
        safety |= {name: _of_result(node, given) if is_standard else None for name in node.output if name not in typed}


def _of_result(node: Any, given: list[_Safety]) -> _Safety:
    # An attribute that a function's caller supplies has no value here.
    attributes = {attribute.name: attribute for attribute in node.attribute if not attribute.ref_attr_name}
    if node.op_type == "Constant" and "value" in attributes:
        return _of_tensor(attributes["value"].t)
    if node.op_type == "Constant" and (value := attributes.get("value_int") or attributes.get("value_ints")):
        return _of_integers(np.array([value.i, *value.ints]))
    if node.op_type == "Cast" and "to" in attributes:
        if attributes["to"].i not in _WIDE:
            return "other type"
        return "not negative" if given == ["not negative"] and attributes["to"].i == _INT64 else None
    if node.op_type in _CAN_WRAP:
        return "other type" if "other type" in given else None
    if node.op_type in _OF_ALL_INPUTS and given:
        return "other type" if "other type" in given else "not negative" if set(given) == {"not negative"} else None
    return given[0] if node.op_type in _OF_FIRST_INPUT and given else _ALWAYS.get(node.op_type)


def _of_tensor(tensor: Any) -> _Safety:
    if tensor.data_type not in _WIDE:
        return "other type"
    if tensor.external_data:
        return None
    raw = np.frombuffer(tensor.raw_data, _WIDE[tensor.data_type])
    return _of_integers(raw if raw.size else np.array(tensor.int32_data or tensor.int64_data))


def _of_integers(values: Array) -> _Safety:
    if (values == -1).any():
        return None
    return "not negative" if (values >= 0).all() else "not -1"


def _check(division: Any, prefix: str) -> list[Any]:
    """Nodes that pass the dividend on, or fail. They suit any type and opset, since a function's types can vary."""
    from onnx import helper, numpy_helper

    nodes: list[Any] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{prefix}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(value: int | list[int]) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def equals(name: str, value: int) -> str:
        return add("Equal", add("Cast", name, to=_INT64), constant(value))

    dividend, divisor = division.input
    # Doubling wraps the smallest integer round to zero.
    is_smallest = add("And", equals(add("Add", dividend, dividend), 0), add("Not", equals(dividend, 0)))
    overflows = add("ReduceSum", add("Cast", add("And", is_smallest, equals(divisor, -1)), to=_INT32), keepdims=0)
    zero = add("Gather", constant([0]), overflows)  # any other index is out of range
    add("Reshape", dividend, add("Add", add("Shape", dividend), zero))
    return nodes
