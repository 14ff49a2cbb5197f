"""Finds, behind a model's output, the values that a loss is taken on."""

from dataclasses import dataclass, replace
from typing import Any

from modelpool.runtime.engines.onnx.graph import class_labels
from modelpool.runtime.tools.training.graph import Graph, attributes
from modelpool.runtime.tools.training.objectives import Classes, Link
from modelpool.runtime.tools.training.rules import RESHAPES

_PASSIVE = (*RESHAPES, "Cast")
_LINKS: dict[str | bytes, Link] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", b"SOFTMAX"), "softmax"),
    **dict.fromkeys(("Sigmoid", b"LOGISTIC"), "sigmoid"),
}


@dataclass(frozen=True)
class Head:
    output: str
    scores: str
    """The last floating-point value on the way to the output. Squared error is taken here."""
    logits: str
    """Cross-entropy is taken here."""
    link: Link | None
    classes: Classes | None


def heads_of(graph: Graph) -> list[Head]:
    """A head for each output. Heads that share their logits share their classes."""
    heads = [_head(graph, output) for output in graph.outputs]
    classes = {head.logits: head.classes for head in heads if head.classes}
    return [replace(head, classes=classes.get(head.logits)) for head in heads]


def _head(graph: Graph, output: str) -> Head:
    (name, node), classes = graph.behind(output, _PASSIVE), None
    while node is not None:
        source = node.input[0] if node.input else ""
        if node.op_type == "LinearClassifier":
            link = _LINKS.get(attributes(node).get("post_transform", b"NONE"))
            return Head(output, node.output[1], node.output[1], link, class_labels(node))
        if node.op_type == "ZipMap":
            classes = class_labels(node)
        elif node.op_type == "ArrayFeatureExtractor" and (labels := graph.constant(source)) is not None:
            classes, source = tuple(labels.ravel().tolist()), node.input[1]
        elif node.op_type not in ("ArgMax", "Binarizer") and not _normalises_a_classifier(graph, node):
            break
        name, node = graph.behind(source, _PASSIVE)
    last = _sigmoid_of_two_columns(graph, node) or graph.behind(name, (*_PASSIVE, "Clip"))[1]
    if last is not None and last.op_type in _LINKS:
        return Head(output, name, graph.behind(last.input[0], _PASSIVE)[0], _LINKS[last.op_type], classes)
    return Head(output, name, name, None, classes)


def _made_by(graph: Graph, name: str, operator: str) -> Any:
    node = graph.producers.get(name)
    return node if node is not None and node.op_type == operator else None


def _normalises_a_classifier(graph: Graph, node: Any) -> bool:
    return node.op_type == "Normalizer" and _made_by(graph, node.input[0], "LinearClassifier") is not None


def _sigmoid_of_two_columns(graph: Graph, node: Any) -> Any:
    """skl2onnx ends a binary classifier with `Concat(1 - p, p)`."""
    if node is None or node.op_type != "Concat" or len(node.input) != 2:
        return None
    complement = _made_by(graph, node.input[0], "Sub")
    return _made_by(graph, node.input[1], "Sigmoid") if complement and complement.input[1] == node.input[1] else None
