"""Checks that the CPU plugin leaves out. Without them it answers a bad input with zeros, or with the last answer."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from openvino import opset13 as ops

Shapes = tuple[tuple[int, ...], ...]

_SHAPES_REMEMBERED = 1024


def shape_check(model: Any) -> Callable[[Shapes], object]:
    """A function that raises for shapes that don't fit each other, or that are smaller than a kernel."""
    return lru_cache(_SHAPES_REMEMBERED)(lambda given: model.clone().reshape(dict(enumerate(map(list, given)))))


def add_index_checks(model: Any) -> list[str]:
    """Adds an output for each look-up, which is true if an index is out of range. Returns the look-ups' names."""
    checks = dict(_index_checks(model))
    model.add_results([ops.result(check) for check in checks.values()])
    return [node.get_friendly_name() for node in checks]


def _index_checks(model: Any) -> Iterator[tuple[Any, Any]]:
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
        flat = ops.concat([ops.reshape(outside, np.array([-1]), False), ops.constant(np.array([False]))], 0)
        yield node, ops.reduce_logical_or(flat, np.int64(0))
