"""Makes int8 graphs whose scales are fixed, from the ranges that samples show. ONNX Runtime's quantiser writes them."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.specs import Array, Values
from modelpool.runtime.engines.onnx.sessions import open_apart, save_optimised
from modelpool.runtime.engines.onnx.staging import staged

_PRODUCTS = ("MatMul", "Gemm")
_BETWEEN_CONVOLUTIONS = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu")
_OPSET_FOR_CHANNELS = 13
_MOVED_TO_THE_WEIGHTS = 0.7  # SmoothQuant's alpha. It is above a half since the weights get a scale for each channel


class Calibration:
    """A layer is a convolution, or a product with constant weights."""

    def __init__(self, source: Path, samples: Iterable[Values]) -> None:
        self._model = model = _simplified(source)
        self._weights = {one.name: one for one in model.graph.initializer if one.data_type == onnx.TensorProto.FLOAT}
        self._layers = {node.name: node for node in model.graph.node if self._is_a_layer(node)}
        if not self._layers:
            raise LoadError("it has no convolution or matrix product with float32 weights")
        self.layers = [*self._layers]
        nodes = self._with_what_joins(self.layers)
        names = {node.input[0] for node in nodes} | {node.output[0] for node in nodes if node.op_type not in _PRODUCTS}
        by_channel = {node.input[0] for node in nodes if node.op_type == "MatMul"}
        self._ranges = _ranges_of(model, sorted(names), by_channel, samples)

    def quantised(self, layers: Collection[str]) -> bytes:
        """The graph with those layers in int8."""
        (model := onnx.ModelProto()).CopyFrom(self._model)
        nodes = self._with_what_joins(layers)
        ranges = self._ranges | self._smooth(model.graph, {one.name for one in nodes if one.op_type == "MatMul"})
        bounds = {name: (np.asarray(low.min()), np.asarray(high.max())) for name, (low, high) in ranges.items()}
        quantiser = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=True,  # sums of 8-bit products saturate on a CPU without VNNI
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            extra_options={"OpTypesToExcludeOutputQuantization": [*_PRODUCTS]},
        )
        quantiser.quantize_model()
        quantiser.model.topological_sort()
        return bytes(quantiser.model.model.SerializeToString())

    def _is_a_layer(self, node: Any) -> bool:
        if node.domain or node.op_type not in ("Conv", *_PRODUCTS) or node.input[0] in self._weights:
            return False
        return node.input[1] in self._weights and (
            node.op_type == "Conv" or len(self._weights[node.input[1]].dims) == 2
        )

    def _with_what_joins(self, layers: Collection[str]) -> list[Any]:
        """Convolutions are faster only if their values stay in int8 from one to the next."""
        nodes, in_int8 = [], set[str]()
        for node in self._model.graph.node:
            values = {*node.input[:1]} if node.op_type == "Clip" else {*node.input}
            joins = not node.domain and node.op_type in _BETWEEN_CONVOLUTIONS and values <= in_int8
            if node.name in layers or joins:
                nodes.append(node)
                in_int8 |= set() if node.op_type in _PRODUCTS else {node.output[0]}
        return nodes

    def _smooth(self, graph: Any, products: Collection[str]) -> dict[str, tuple[Array, Array]]:
        """Scales each channel down before a product, and its weights up. Returns the new values' ranges.

        A transformer has a few huge channels, and one scale for those leaves no steps for the rest (Xiao et al., 2023).
        """
        readers, ranges = defaultdict(list), {}
        for node in (node for node in graph.node if node.name in products):
            readers[node.input[0]].append(node)
        for name, nodes in readers.items():
            (low, high), smooth = self._ranges[name], f"{name}/smooth"
            weights = [numpy_helper.to_array(self._weights[node.input[1]]) for node in nodes]
            sizes = np.maximum(-low, high), np.abs(np.hstack(weights)).max(1)
            of_values, of_weights = (np.maximum(one, one.max() * 1e-3) if one.any() else one + 1 for one in sizes)
            scales = of_values**_MOVED_TO_THE_WEIGHTS / of_weights ** (1 - _MOVED_TO_THE_WEIGHTS)
            graph.initializer.append(numpy_helper.from_array(1 / scales, f"{smooth}/scales"))
            graph.node.append(helper.make_node("Mul", [name, f"{smooth}/scales"], [smooth], smooth))
            graph.value_info.append(helper.make_tensor_value_info(smooth, onnx.TensorProto.FLOAT, None))
            ranges[smooth] = low / scales, high / scales
            for node, array in zip(nodes, weights, strict=True):
                node.input[:] = smooth, f"{node.name}/smooth"
                graph.initializer.append(numpy_helper.from_array(array * scales[:, None], node.input[1]))
        return ranges


def _simplified(source: Path) -> Any:
    """With constants and batch normalisation folded, a name for each node, and a type for each value."""
    with tempfile.TemporaryDirectory(prefix="modelpool-") as folder, staged(source) as files:
        save_optimised(files, target := Path(folder, "model.onnx"), for_cpu=False)
        model = onnx.load(target)
    if any(not one.domain and one.version < _OPSET_FOR_CHANNELS for one in model.opset_import):
        model = version_converter.convert_version(model, _OPSET_FOR_CHANNELS)
    biases = {name for node in model.graph.node if node.op_type == "Gemm" for name in node.input[2:]}
    for bias in (one for one in model.graph.initializer if one.name in biases and one.dims[:-1] == [1]):
        del bias.dims[0]  # skl2onnx writes one as a row, which the quantiser can't take
    del model.graph.value_info[:]
    names = set[str]()
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.name or node.op_type}#{index}" if not node.name or node.name in names else node.name
        names.add(node.name)
    add_infer_metadata(model := onnx.shape_inference.infer_shapes(model))  # or the quantiser does it again each time
    return model


def _ranges_of(
    model: Any, names: list[str], by_channel: Collection[str], samples: Iterable[Values]
) -> dict[str, tuple[Array, Array]]:
    """The least and the most of each value, which always take in zero. A channel is a place on the last axis."""
    (exposed := onnx.ModelProto()).CopyFrom(model)
    for name in {*names} - {output.name for output in model.graph.output}:
        exposed.graph.output.add(name=name)
    session, zero = open_apart(exposed.SerializeToString(), Path()), np.zeros(1, np.float32)
    ranges = dict.fromkeys(names, (zero, zero))
    for sample in samples:
        for name, value in zip(names, session.run(names, sample), strict=True):
            rows = value.reshape(-1, value.shape[-1] if name in by_channel else 1)
            low, high = rows.min(0, initial=0), rows.max(0, initial=0)
            if not np.isfinite([low, high]).all():
                raise LoadError("a sample makes a value inside the model infinite or NaN")
            ranges[name] = np.minimum(ranges[name][0], low), np.maximum(ranges[name][1], high)
    return ranges
