"""A model with int8 weights in its matrix products, for those who ask for it."""

import tempfile
from pathlib import Path

from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.errors import LoadError


def quantise(source: Path | bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with failing_as(LoadError, "it can't be quantised"), tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
        # Convolutions are left alone, since their integer form is slower.
        quantize_dynamic(model, Path(folder, "int8.onnx"), op_types_to_quantize=["MatMul"], per_channel=True)
        return Path(folder, "int8.onnx").read_bytes()
