"""An ONNX Runtime session's inputs and outputs, as our specs."""

import re
from dataclasses import replace
from typing import Any

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import DEFAULT_METHOD, Kind, MethodSpec, TensorSpec, checked_dtype
from modelpool.runtime.engines.onnx.graph import names_with_known_rank, zipmap_classes

_RENAMED = {"float": "float32", "double": "float64"}
_KINDS: dict[str, Kind] = {"": "tensor", "seq(": "sequence", "map(": "map", "seq(map(": "records"}
_TYPE = re.compile(
    r"(?P<optional>optional\()?(?P<kind>(?:seq\()?(?:map\()?)(?:(?P<key>\w+),)?tensor\((?P<dtype>\w+)\)+"
)


def describe(session: Any, graph: Any) -> MethodSpec:
    ranked, classes = names_with_known_rank(graph), zipmap_classes(graph)

    def spec(argument: Any) -> TensorSpec:
        return _spec(argument, argument.name in ranked, classes.get(argument.name))

    # An input that has an initializer takes that as its default.
    defaulted = [replace(spec(argument), optional=True) for argument in session.get_overridable_initializers()]
    inputs = (*map(spec, session.get_inputs()), *defaulted)
    return MethodSpec(DEFAULT_METHOD, inputs, tuple(map(spec, session.get_outputs())))


def _spec(argument: Any, rank_is_known: bool, classes: tuple[int | str, ...] | None) -> TensorSpec:
    parts = _TYPE.fullmatch(argument.type)
    if parts is None:
        raise LoadError(f"{quote(argument.name)} has the type {argument.type}, which can't be an input or output")
    kind = _KINDS[parts["kind"]]
    shape: tuple[int, ...] | None = None
    axes: tuple[str | None, ...] | None = None
    if classes is not None:
        shape, axes = (-1, len(classes)), (None, None)
    elif kind == "tensor" and (argument.shape or rank_is_known):  # the session says [] for scalar and unknown alike
        shape = tuple(size if isinstance(size, int) and size >= 0 else -1 for size in argument.shape)
        axes = tuple(size if isinstance(size, str) else None for size in argument.shape)
    dtype, optional = (
        checked_dtype(argument.name, _RENAMED.get(parts["dtype"], parts["dtype"])),
        bool(parts["optional"]),
    )
    return TensorSpec(argument.name, dtype, shape, axes, kind, optional, parts["key"], classes)
