"""A model with int8 weights in its matrix products, for those who ask for it."""

import tempfile
from pathlib import Path

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.engines.faults import failing_as


def quantise(source: Path | bytes) -> bytes:
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    with failing_as(LoadError, "it can't be quantised"), tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
        add_pre_process_metadata(model)  # or it sets up the root logger, to give advice that users can't act on
        # Convolutions are left alone, since their integer form is slower.
        # Weights get 7 bits, since sums of 8-bit products saturate on a CPU without VNNI.
        target = Path(folder, "int8.onnx")
        quantize_dynamic(model, target, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
        return target.read_bytes()
