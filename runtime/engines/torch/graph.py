"""What an exported PyTorch graph says of its state, and of its rows."""

import operator
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch._higher_order_ops

from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.crossings import EVERY_AXIS, Step

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_READS_NO_VALUES = re.compile(r"sym_\w+|new_\w+|\w+_like|_assert_tensor_metadata")
_READS_ONLY_THE_FIRST = re.compile(r"\w+_as")
_KEEPS_ITS_AXIS = re.compile(r"\w*(softmax|cum|sort|topk|flip|roll|gather|scatter|index_select|fft)\w*")


def inline_no_grad(module: Any) -> None:
    """A `no_grad` block is exported as a graph of its own, which changes nothing in inference and hides its steps."""
    graph = module.graph
    while block := next(iter(graph.find_nodes(op="call_function", target=_NO_GRAD)), None):
        _, holder, *arguments = block.args
        body = module.get_submodule(holder.target).graph
        copies = dict(zip(body.find_nodes(op="placeholder"), arguments, strict=True))
        with graph.inserting_before(block):
            results = graph.graph_copy(body, copies)
        for inner in body.find_nodes(op="get_attr"):
            copies[inner].target = f"{holder.target}.{inner.target}"
        for user in list(block.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(block)
    module.recompile()


def changed_weights(module: Any) -> Iterator[str]:
    """The names of the buffers, parameters and constants that a run writes to, directly or through a view."""
    for node in module.graph.nodes:
        for argument, value in _arguments(node):
            if argument.alias_info and argument.alias_info.is_write:
                for viewed in map(_viewed, value if isinstance(value, list) else [value]):
                    if getattr(viewed, "op", None) == "get_attr":
                        yield str(viewed.target)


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
        has_body = isinstance(node.target, torch._ops.HigherOrderOperator)  # whose values can't be seen
        yield Step(kind, source.name, inputs, [node.name], EVERY_AXIS if has_body else along)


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


def _viewed(value: Any) -> Any:
    """The node whose memory this one shares."""
    while isinstance(value, torch.fx.Node) and value.args:
        source = value.args[0] if value.target is operator.getitem else value
        schema = getattr(source.target, "_schema", None)
        if not (schema and schema.returns and schema.returns[0].alias_info):
            break
        value = source.args[0]
    return value
