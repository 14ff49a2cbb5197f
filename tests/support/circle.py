"""Dense networks as circle and TFLite files."""

import flatbuffers
import numpy as np
from circle_schema import circle


def _make(kind, **fields):
    record = getattr(getattr(circle, kind), f"{kind}T")()
    vars(record).update(fields)
    return record


def dense(path, widths, rows=-1, softmax=False):
    """Layers with ReLU between them, from the input "x" to the output "y"."""
    random, tensors, buffers, operators = np.random.default_rng(0), [], [_make("Buffer")], []

    def tensor(name, shape, weights=None):
        if weights is not None:
            buffers.append(_make("Buffer", data=np.float32(weights).view(np.uint8).ravel()))
        fields = {"shape": [abs(size) for size in shape], "shapeSignature": shape if -1 in shape else None}
        tensors.append(_make("Tensor", name=name, buffer=0 if weights is None else len(buffers) - 1, **fields))
        return len(tensors) - 1

    def operator(code, inputs, width, kind, **options):
        output = tensor(f"step {len(operators)}", [rows, width])
        settings = {
            "builtinOptionsType": getattr(circle.BuiltinOptions.BuiltinOptions, kind),
            "builtinOptions": _make(kind, **options),
        }
        operators.append(_make("Operator", opcodeIndex=code, inputs=inputs, outputs=[output], **settings))
        return output

    last = tensor("x", [rows, widths[0]])
    for index, shape in enumerate(zip(widths[1:], widths, strict=False)):
        weights = tensor(f"weights {index}", list(shape), random.standard_normal(shape) / shape[1] ** 0.5)
        bias = tensor(f"bias {index}", [shape[0]], random.standard_normal(shape[0]) / 10)
        relu = int(index < len(widths) - 2)
        last = operator(0, [last, weights, bias], shape[0], "FullyConnectedOptions", fusedActivationFunction=relu)
    if softmax:
        last = operator(1, [last], widths[-1], "SoftmaxOptions", beta=1.0)
    tensors[last].name = "y"
    names = circle.BuiltinOperator.BuiltinOperator
    codes = [
        _make("OperatorCode", deprecatedBuiltinCode=n, builtinCode=n) for n in (names.FULLY_CONNECTED, names.SOFTMAX)
    ]
    graph = _make("SubGraph", tensors=tensors, inputs=[0], outputs=[last], operators=operators, name="main")
    is_circle, builder = path.suffix == ".circle", flatbuffers.Builder()
    model = _make("Model", version=0 if is_circle else 3, operatorCodes=codes, subgraphs=[graph], buffers=buffers)
    builder.Finish(model.Pack(builder), b"CIR0" if is_circle else b"TFL3")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(builder.Output())
    return path
