"""The trainable plan: for each operator's index, the operator, where it runs, and its functions."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import ConflictError, InvalidInputError, quote, unknown
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.tools.training.graph import Graph, attributes, reads
from modelpool.runtime.tools.training.heads import Head, heads_of
from modelpool.runtime.tools.training.rules import DENSE, FLOAT_TYPES, RESHAPES, RULES, Rule


@dataclass
class Step:
    """An operator of the tail."""

    index: int
    rule: Rule
    attributes: dict[str, Any]
    inputs: list[str]
    output: str
    constants: dict[int, Array]
    """By their position among the inputs."""
    trained: list[int] = field(default_factory=list)

    def arguments(self, values: Values) -> list[Any]:
        """None stands for an optional input that is left out."""
        return [self.constants.get(place, values.get(name)) for place, name in enumerate(self.inputs)]

    def variables(self) -> list[str]:
        return [name for place, name in enumerate(self.inputs) if name and place not in self.constants]


@dataclass(frozen=True)
class Plan:
    head: Head
    steps: dict[int, Step]
    """The tail, in order. Every other operator is frozen, or only reads the tail's results."""
    stop: str
    """Where training stops, and why."""

    @property
    def layers(self) -> int:
        return sum(step.rule is DENSE for step in self.steps.values())

    @property
    def hides_its_logits(self) -> bool:
        """Whether it gives probabilities that were changed afterwards, and that would be mistaken for logits."""
        last_steps = takewhile(lambda step: step.rule is not DENSE, reversed(self.steps.values()))
        squashing = [RULES[name] for name in ("Sigmoid", "HardSigmoid", "Softmax", "LogSoftmax")]
        return self.head.link is None and any(step.rule in squashing for step in last_steps)

    @property
    def features(self) -> list[str]:
        """What the trunk hands to the tail."""
        made = {step.output for step in self.steps.values()}
        return sorted({name for step in self.steps.values() for name in step.variables()} - made)


def plans(graph: Graph, layers: int | None, output: str | None) -> list[Plan]:
    """A plan for each distinct head. If `layers` is None, every layer that can be reached is trained."""
    if output is not None and output not in graph.outputs:
        raise InvalidInputError(unknown("output", output, graph.outputs))
    heads = {head.logits: head for head in reversed(heads_of(graph)) if output in (None, head.output)}
    return [_plan(graph, head, layers or len(graph.nodes)) for head in reversed(heads.values())]


def choose_plan(graph: Graph, layers: int, output: str | None) -> Plan:
    found = plans(graph, layers, output)
    trainable = [plan for plan in found if plan.layers]
    if not trainable:
        raise ConflictError(f"the model has no dense layer that can be trained: {found[0].stop}")
    if len(trainable) > 1:
        names = quote([plan.head.output for plan in trainable])
        raise InvalidInputError(f'several outputs can be trained, so the "output" setting must name one of {names}')
    if (plan := trainable[0]).layers < layers:
        raise InvalidInputError(f"{layers} layers were asked for, but only {plan.layers} can be trained: {plan.stop}")
    return plan


def _plan(graph: Graph, head: Head, layers: int) -> Plan:
    """Walks back from the head. A value that the engine reads on the way there must stay as it is."""
    wanted, frozen, steps, stops = {head.scores}, set[str](), [], list[str]()
    for index, node in reversed(list(enumerate(graph.nodes))):
        if wanted.isdisjoint(node.output) and frozen.isdisjoint(node.output):
            continue
        step = _step(graph, index, head) if layers and frozen.isdisjoint(node.output) else None
        if step is not None:
            steps.append(step)
            wanted.update(step.variables())
            layers -= step.rule is DENSE
            continue
        if not stops:
            why = "which has no backward function here" if layers else "after the layers that were asked for"
            stops.append(f"training stops at operator {index}, {node.op_type}, {why}")
        if node.op_type not in ("Shape", "Size"):
            frozen.update(reads(node))
    return Plan(head, _from_first_layer(steps[::-1]), stops[0] if stops else "training reaches the model's inputs")


def _from_first_layer(steps: list[Step]) -> dict[int, Step]:
    """Leaves to the engine what no weight affects, and marks the Add after a product as its bias."""
    tail: dict[str, Step] = {}
    for step in steps:
        sources = [tail[name] for name in step.variables() if name in tail]
        if step.rule is RULES["Add"] and any(one.rule is DENSE and len(one.inputs) == 2 for one in sources):
            step.trained = list(step.constants)
        if sources or step.rule is DENSE:
            tail[step.output] = step
    return {step.index: step for step in tail.values()}


def _step(graph: Graph, index: int, head: Head) -> Step | None:
    node = graph.nodes[index]
    rule, given = RULES.get(node.op_type), attributes(node)
    if rule is None or node.domain not in ("", "ai.onnx", "ai.onnx.ml") or given.get("transA"):
        return None
    if node.op_type.startswith("Linear"):
        return _linear_step(index, node, head)
    if (node.op_type == "Cast" and given["to"] not in FLOAT_TYPES) or given.get("training_mode"):
        return None
    inputs = list(node.input[:1] if node.op_type in RESHAPES else node.input)
    while not inputs[-1]:
        inputs.pop()
    constants = {place: array for place, name in enumerate(inputs) if (array := graph.constant(name)) is not None}
    fixed = inputs[rule.variables or len(inputs) :]
    if any(name and place not in constants for place, name in enumerate(fixed, rule.variables or 0)):
        return None
    step = Step(index, rule, given, inputs, node.output[0], constants)
    if rule is DENSE:
        if 0 in constants or constants[1].ndim != 2 or constants[1].dtype not in FLOAT_TYPES.values():
            return None
        step.trained = list(constants)
    return step


def _linear_step(index: int, node: Any, head: Head) -> Step | None:
    """scikit-learn's linear models, whose weights are attributes. A classifier's own link is left to the loss."""
    given, output = attributes(node), node.output[-1]
    left_to_the_loss = output == head.scores and head.link is not None
    if given.get("post_transform", b"NONE") != b"NONE" and not left_to_the_loss:
        return None
    bias = np.array(given.get("intercepts") or [0] * given.get("targets", 1), np.float32)
    weights = np.array(given["coefficients"], np.float32).reshape(len(bias), -1)
    return Step(index, DENSE, {"transB": 1}, [node.input[0], "", ""], output, {1: weights, 2: bias}, [1, 2])
