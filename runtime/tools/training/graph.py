"""An ONNX graph, indexed for walking it backwards and for writing weights into it."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelpool.runtime.core.errors import TooLargeError
from modelpool.runtime.core.specs import Array
from modelpool.runtime.engines import companions
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.onnx.graph import parse, subgraphs
from modelpool.runtime.engines.onnx.staging import staged

_LARGEST_FILE = 2 * 10**9  # protobuf's limit is a little over this


def attributes(node: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def set_attribute(node: Any, name: str, value: Any) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


def reads(node: Any) -> Iterator[str]:
    """The values that it uses, including those that its bodies take from outside."""
    yield from filter(None, node.input)
    for body in subgraphs(node):
        yield from (output.name for output in body.output)
        for inner in body.node:
            yield from reads(inner)


class Graph:
    def __init__(self, path: Path) -> None:
        with loading("onnx"):
            if sum(file.stat().st_size for file in (path, *companions(path))) > _LARGEST_FILE:
                raise TooLargeError("a model of over 2 GB can't be trained")
            self.model = parse(path)
            with staged(path) as files:
                onnx.load_external_data_for_model(self.model, str(files.parent))
        self.nodes = list(self.model.graph.node)
        self.outputs = [output.name for output in self.model.graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in self.model.graph.initializer}

    def behind(self, name: str, skipped: Collection[str]) -> tuple[str, Any]:
        """The value, and the node that makes it, once operators of these types are passed over."""
        while (node := self.producers.get(name)) and node.op_type in skipped:
            name = node.input[0]
        return name, node

    def constant(self, name: str) -> Array | None:
        name, node = self.behind(name, ["Identity"])  # PyTorch stores equal tensors once
        if node is None:
            return numpy_helper.to_array(self._initializers[name]) if name in self._initializers else None
        if node.op_type == "Constant":
            value = helper.get_attribute_value(node.attribute[0])
            return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value, np.float32)
        if node.op_type == "Transpose" and (array := self.constant(node.input[0])) is not None:
            return array.transpose(attributes(node).get("perm"))
        return None

    def with_weights(self, weights: dict[tuple[int, int], Array]) -> bytes:
        """The file, with new values for some nodes' inputs. The keys are a node's index and an input's position."""
        graph, users = self.model.graph, self._users()
        constants = []
        for (index, position), array in weights.items():
            node = self.nodes[index]
            if node.op_type.startswith("Linear"):
                set_attribute(node, ("coefficients", "intercepts")[position - 1], array.ravel().tolist())
            elif users[name := node.input[position]] == 1 and name in self._initializers:
                self._initializers[name].CopyFrom(numpy_helper.from_array(array, name))
            else:  # other nodes may use it, and they stay as they are
                node.input[position] = copy = f"{name}.trained.{index}"
                constants.append(helper.make_node("Constant", [], [copy], value=numpy_helper.from_array(array)))
        for constant in constants:
            graph.node.insert(0, constant)
        self._drop_unused_constants()
        return bytes(self.model.SerializeToString())

    def _users(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for node in self.model.graph.node for name in reads(node))])

    def _drop_unused_constants(self) -> None:
        graph, users = self.model.graph, self._users()
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type in ("Constant", "Identity", "Transpose") and not users[node.output[0]]:
                users.subtract(node.input)
                del graph.node[index]
        users.update(value.name for value in graph.input)
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if not users[tensor.name]:
                del graph.initializer[index]
