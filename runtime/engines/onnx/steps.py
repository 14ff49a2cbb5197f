"""An ONNX graph's steps, and every value between them, for finding one that crosses rows."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.crossings import EVERY_AXIS, Step, first_crossing
from modelpool.runtime.engines.onnx import graph
from modelpool.runtime.engines.onnx.divisions import is_check
from modelpool.runtime.engines.onnx.runs import run_with_bfloat16
from modelpool.runtime.engines.onnx.sessions import open_apart

# Operators that work along their `axis` and keep its length, each with its default axis.
_DEFAULT_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax", "QLinearSoftmax", "BiasSoftmax", "TopK"), -1),
    **dict.fromkeys(("LpNormalization", "Normalizer", "LayerNormalization", "RMSNormalization", "Trilu"), -1),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), 0),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), 0),
    **dict.fromkeys(("DFT", "SimplifiedLayerNormalization"), -1),
}
_ON_THE_WHOLE_TENSOR = re.compile("DynamicQuantize.*|NonZero|Unique|Compress|NonMaxSuppression|Scan")
# A body's values can't be seen, so any of these inside one counts.
_SUSPECT_IN_A_BODY = re.compile(
    "|".join([r"Reduce.*|Arg.*|Cum.*|.*MatMul|Gemm|Einsum|Slice|Mean.+", _ON_THE_WHOLE_TENSOR.pattern, *_DEFAULT_AXES])
)


def find_crossing(optimised: Path, fewer: Values, more: Values, has_bfloat16: bool) -> str | None:
    """Reads the optimised graph, since its functions are inlined and its weights are mapped, not copied."""
    model = graph.parse(optimised)
    nodes, known = model.graph.node, {value.name for value in model.graph.output}
    settings = (name for node in nodes if node.op_type in ("CumSum", "CumProd", "Slice") for name in node.input[1:])
    wanted = {name for node in nodes for name in node.output} | set(settings)
    for name in wanted - known - {""}:
        model.graph.output.add().name = name
    session = open_apart(model.SerializeToString(), optimised.parent)
    names = [output.name for output in session.get_outputs() if output.type.startswith("tensor")]

    def values(inputs: Values) -> Values:
        if has_bfloat16:
            return inputs | run_with_bfloat16(session, inputs, names, None)
        return inputs | dict(zip(names, session.run(names, inputs), strict=True))

    seen = values(fewer)
    return first_crossing((step for node in nodes for step in _steps(node, seen)), fewer, seen, values(more))


def _steps(node: Any, values: Values) -> Iterator[Step]:
    if node.op_type in ("Shape", "Size") or (is_check(node.name) and node.op_type != "Reshape"):  # which passes rows on
        return
    inner = [one for body in graph.subgraphs(node) for one in graph.every_node(body)]
    inputs = [*node.input, *(name for one in inner if one.op_type != "Shape" for name in one.input)]
    for one in inner:
        if _SUSPECT_IN_A_BODY.fullmatch(one.op_type) and not is_check(one.name):
            yield Step(one.op_type, _name(one), inputs, (), EVERY_AXIS)
    indices = node.input[1] if node.op_type.startswith(("Gather", "Scatter")) else None
    yield Step(node.op_type, _name(node), inputs, node.output, _along(node, values), indices)


def _name(node: Any) -> str:
    return str(node.name or node.output[0])


def _along(node: Any, values: Values) -> Sequence[int]:
    kind, attributes = node.op_type, {attribute.name: attribute for attribute in node.attribute}

    def number(name: str, default: int) -> int:
        return int(attributes[name].i) if name in attributes else default

    if _ON_THE_WHOLE_TENSOR.fullmatch(kind) or number("training_mode", 0):
        return EVERY_AXIS
    if kind in _DEFAULT_AXES and not number("batch_dims", 0) and not number("layout", 0):
        return [number("axis", _DEFAULT_AXES[kind])]
    if kind in ("CumSum", "CumProd"):
        return [values[node.input[1]].item()]
    if kind == "Slice" and len(node.input) > 4 and node.input[4]:
        strides = values[node.input[4]].tolist()
        axes = values[node.input[3]].tolist() if node.input[3] else range(len(strides))
        return [axis for axis, stride in zip(axes, strides, strict=True) if stride != 1]
    if kind == "MeanVarianceNormalization":
        return list(attributes["axes"].ints) if "axes" in attributes else [0, 2, 3]
    return [number("time_axis", 0)] if kind == "ReverseSequence" else ()
