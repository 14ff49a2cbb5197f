"""What an exported PyTorch graph says of its state, and of its rows."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from modelpool.runtime.engines.crossings import Step
from modelpool.runtime.specs import Values

_READS_NO_VALUES = re.compile(r"sym_\w+|new_\w+|\w+_like|_assert_tensor_metadata")
_READS_ONLY_THE_FIRST = re.compile(r"\w+_as")
_KEEPS_ITS_AXIS = re.compile(r"\w*(softmax|cum|sort|topk|flip|roll|gather|scatter|index_select|fft)\w*")


def changed_weight(program: Any) -> str | None:
    """The name of a buffer, parameter or constant that a run writes to, directly or through a view."""
    signature = program.graph_signature
    kept = {one.arg.name: one.target for one in signature.input_specs if one.kind.name != "USER_INPUT"}
    changed = [one.target for one in signature.output_specs if one.kind.name.startswith(("BUFFER_", "PARAMETER_"))]
    for node in program.graph.nodes:
        for argument, value in _arguments(node):
            if argument.alias_info and argument.alias_info.is_write:
                changed += [kept.get(_viewed(one)) for one in (value if isinstance(value, list) else [value])]
    return next(filter(None, changed), None)


def steps(module: Any) -> Iterator[Step]:
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        source = node.args[0] if node.target is operator.getitem else node
        kind = getattr(source.target, "__name__", "call").partition(".")[0]
        if _READS_NO_VALUES.fullmatch(kind):
            continue
        inputs = [one.name for one in node.all_input_nodes][: 1 if _READS_ONLY_THE_FIRST.fullmatch(kind) else None]
        named = [value for argument, value in _arguments(node) if argument.name in ("dim", "dims")]
        along = np.ravel(named).tolist() if _KEEPS_ITS_AXIS.fullmatch(kind) else ()
        yield Step(kind, source.name, inputs, [node.name], along)


def every_value(module: Any, arguments: list[Any]) -> Values:
    """`arguments` are the graph's inputs, in order."""
    values: Values = {}

    class Recorder(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            value = super().run_node(node)
            if node.op != "get_attr" and isinstance(value, torch.Tensor | int | float):
                tensor = torch.as_tensor(value).cpu()
                values[node.name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()
            return value

    Recorder(module).run(*arguments, enable_io_processing=False)
    return values


def _arguments(node: Any) -> Iterator[tuple[Any, Any]]:
    for index, argument in enumerate(schema.arguments if (schema := getattr(node.target, "_schema", None)) else ()):
        given = node.args[index] if index < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        yield argument, given


def _viewed(value: Any) -> str:
    """The name of the value whose memory this one shares."""
    while isinstance(value, torch.fx.Node) and value.args:
        source = value.args[0] if value.target is operator.getitem else value
        schema = getattr(source.target, "_schema", None)
        if not (schema and schema.returns and schema.returns[0].alias_info):
            break
        value = source.args[0]
    return str(value)
