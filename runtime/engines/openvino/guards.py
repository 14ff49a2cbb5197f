"""Checks that the CPU plugin leaves out. Without them it answers a bad input with zeros, or with the last answer."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from openvino import opset13 as ops

from modelpool.runtime.core.errors import quote

Shapes = tuple[tuple[int, ...], ...]

_SHAPES_REMEMBERED = 1024
_DIVISIONS = ("Divide", "Mod", "FloorMod")
_BINARY = {"Add": ops.add, "Subtract": ops.subtract, "Multiply": ops.multiply, "Power": ops.power}
_ARITHMETIC: dict[str, Callable[..., Any]] = _BINARY | {"ReduceSum": ops.reduce_sum, "ReduceProd": ops.reduce_prod}
_ARITHMETIC |= {"CumSum": ops.cum_sum, "Convert": lambda value: value}


def shape_check(model: Any) -> Callable[[Shapes], object]:
    """A function that raises for shapes that don't fit each other, or that are smaller than a kernel."""
    return lru_cache(_SHAPES_REMEMBERED)(lambda given: model.clone().reshape(dict(enumerate(map(list, given)))))


def add_checks(model: Any, is_onnx: bool) -> list[str]:
    """Adds outputs that are true for a value that the plugin would get wrong. Returns what each one means."""
    # ONNX makes an index that is out of range an error. OpenVINO's own format defines an answer for it.
    checks = [*(_index_checks(model) if is_onnx else ()), *_integer_checks(model)]
    for _, wrong in checks:
        flat = ops.concat([ops.reshape(wrong, np.array([-1]), False), ops.constant(np.array([False]))], 0)
        model.add_results([ops.result(ops.reduce_logical_or(flat, np.int64(0)))])
    return [problem for problem, _ in checks]


def _integer_checks(model: Any) -> Iterator[tuple[str, Any]]:
    """The plugin adds and multiplies in 32 bits, and divides in float32. Arithmetic on shapes is not checked."""
    from_caller = {node.get_name() for node in model.get_parameters()}
    for node in model.get_ordered_ops():
        kind, inputs = node.get_type_name(), node.input_values()
        if kind == "ShapeOf" or from_caller.isdisjoint(one.node.get_name() for one in inputs):
            continue
        from_caller.add(node.get_name())
        if kind not in (*_ARITHMETIC, *_DIVISIONS) or not node.get_element_type().is_integral_number():
            continue
        floats = [ops.convert(one, "f32") if index == 0 or kind in _BINARY else one for index, one in enumerate(inputs)]
        problem = f"an integer at {quote(node.get_friendly_name())} is too large for OpenVINO to compute exactly"
        if kind in _DIVISIONS:
            yield problem, ops.greater(ops.abs(floats[0]), np.float32(2**24))
        elif node.get_element_type().bitwidth == 64:
            yield problem, ops.greater(ops.abs(_ARITHMETIC[kind](*floats)), np.float32(2**31))


def _index_checks(model: Any) -> Iterator[tuple[str, Any]]:
    for node in model.get_ordered_ops():
        if not (kind := node.get_type_name()).startswith(("Gather", "ScatterElements", "ScatterND")):
            continue
        data, indices, *others = node.input_values()
        if data.partial_shape.is_static and indices.node.get_type_name() == "Constant":
            continue
        sizes, attributes = ops.shape_of(data), node.get_attributes()
        if "ND" in kind:  # the last axis of the indices holds one for each of several axes
            first = np.int64(attributes.get("batch_dims", 0))
            count = ops.gather(ops.shape_of(indices), np.int64(-1), np.int64(0))
            axes = ops.range(first, ops.add(count, first), np.int64(1), "i64")
        else:
            axes = np.int64(attributes["axis"]) if "axis" in attributes else others[-1]
        bounds, given = ops.gather(sizes, axes, np.int64(0)), ops.convert(indices, "i64")
        outside = ops.logical_or(ops.greater_equal(given, bounds), ops.less(given, ops.negative(bounds)))
        yield f"an index is out of range at {quote(node.get_friendly_name())}", outside
