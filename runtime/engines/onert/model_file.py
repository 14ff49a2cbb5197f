"""What a circle or TFLite file says. onert gives no names, and checks no shapes or types."""

from typing import Any

from circle_schema import circle

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec
from modelpool.runtime.core.tracing import Operator

_TYPES = ("float32", "int32", "int64", "uint8", "int8", "int16", "bool")
_DTYPES = {getattr(circle.TensorType.TensorType, name.upper()): name for name in _TYPES}
_OPERATORS = {code: name for name, code in vars(circle.BuiltinOperator.BuiltinOperator).items() if name.isupper()}


def parse(content: bytes) -> Any:
    """Unpacking reads every table and buffer, so a file that is cut short fails here."""
    if content[4:8] not in (b"CIR0", b"TFL3"):
        raise LoadError("not a circle or TFLite model: it lacks their mark")
    model = circle.Model.ModelT.InitFromObj(circle.Model.Model.GetRootAs(content, 0))
    if any(buffer.offset + buffer.size > len(content) for buffer in model.buffers):
        raise LoadError("it is cut short: its weights lie past its end")
    return model


def describe(model: Any) -> MethodSpec:
    graph = model.subgraphs[0]
    inputs = tuple(_spec(graph.tensors[index], f"input_{position}") for position, index in enumerate(graph.inputs))
    outputs = tuple(_spec(graph.tensors[index], f"output_{position}") for position, index in enumerate(graph.outputs))
    for specs in (inputs, outputs):
        if len({spec.name for spec in specs}) < len(specs):
            raise LoadError(f"two of its inputs or outputs have one name: {quote([spec.name for spec in specs])}")
    return MethodSpec(DEFAULT_METHOD, inputs, outputs)


def operators(model: Any) -> list[Operator]:
    graph, steps = model.subgraphs[0], []
    for index, operator in enumerate(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex]
        # Older files have only the narrow field, and circle's own operators are negative.
        name = _OPERATORS.get(code.builtinCode or code.deprecatedBuiltinCode, "CUSTOM")
        outputs = [(graph.tensors[output].name or b"").decode() for output in operator.outputs]
        steps.append(Operator(name, f"@{index}", outputs, preferred_compute_unit="cpu"))
    return steps


def _spec(tensor: Any, default_name: str) -> TensorSpec:
    name = (tensor.name or b"").decode() or default_name
    if tensor.type not in _DTYPES:
        raise LoadError(f"{quote(name)} has the tensor type {tensor.type}, which onert can't take or give")
    shape = next((sizes for sizes in (tensor.shapeSignature, tensor.shape) if sizes is not None and len(sizes)), ())
    return TensorSpec(name, _DTYPES[tensor.type], tuple(map(int, shape)))
