"""Facts read from an ONNX file itself, with no runtime."""

import importlib.machinery
import importlib.util
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError

_KNOWN_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}
# Operators whose inputs' values, and not just their shapes, decide how much work follows.
_SIZED_BY_VALUE = {
    *("AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "ConstantOfShape", "DFT", "Expand", "HammingWindow"),
    *("HannWindow", "ImageDecoder", "MaxUnpool", "MelWeightMatrix", "NonMaxSuppression", "NonZero", "OneHot", "Pad"),
    *("Range", "Resize", "RoiAlign", "STFT", "Tile", "Upsample", "ConvTransposeWithDynamicPads", "CropAndResize"),
}


@cache
def _schema() -> Any:
    """onnx's protobuf classes, without `import onnx`, which would add a second to every start."""
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise LoadError("the onnx package is missing: pip install onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parse(source: Path | bytes) -> Any:
    """The ModelProto, without its external data."""
    from google.protobuf.message import DecodeError

    try:
        model = _schema().ModelProto.FromString(source if isinstance(source, bytes) else source.read_bytes())
    except DecodeError as error:
        raise LoadError("not an ONNX model, or cut short: its protobuf can't be parsed") from error
    if not model.HasField("graph"):
        raise LoadError("not an ONNX model, or cut short: it has no graph")
    return model


def external_files(path: Path) -> list[Path]:
    """The files that hold the model's external weights."""
    if not _holds(path, b"\x08location"):  # far cheaper than parsing
        return []
    entries = (entry for tensor in every_tensor(parse(path)) for entry in tensor.external_data)
    locations = sorted({entry.value for entry in entries if entry.key == "location"})
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise LoadError(f"its external weights, {location!r}, lie outside the model's folder; move them beside it")
    return [path.parent / location for location in locations]


def _holds(path: Path, mark: bytes) -> bool:
    """Searches the file in pieces. Mapping it would end the process if it were overwritten meanwhile."""
    with path.open("rb") as file:
        tail = b""
        while piece := file.read(2**20):
            if mark in piece or mark in tail + piece[: len(mark)]:
                return True
            tail = piece[-len(mark) :]
    return False


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def every_node(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from every_node(body)


def every_tensor(message: Any) -> Iterator[Any]:
    """Every TensorProto in a message, including those in functions, subgraphs, lists and sparse tensors."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None and field.message_type.name not in ("ValueInfoProto", "TypeProto"):
            value = getattr(message, field.name)
            for child in value if field.is_repeated else [value] * message.HasField(field.name):
                yield from every_tensor(child)


def has_bounded_cost(graph: Any) -> bool:
    return not any(
        node.domain not in _KNOWN_DOMAINS or node.op_type in _SIZED_BY_VALUE or any(subgraphs(node))
        for node in graph.node
    )


def names_with_known_rank(graph: Any) -> set[str]:
    def has_shape(kind: Any) -> bool:
        inner = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
        return bool(inner.tensor_type.HasField("shape"))

    return {value.name for value in (*graph.input, *graph.output) if has_shape(value.type)}


def port_names(graph: Any) -> tuple[list[str], list[str]]:
    """The names of the inputs that have no default, and the names of the outputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name not in weights], [value.name for value in graph.output]


def class_labels(node: Any) -> tuple[int | str, ...]:
    """The labels of a ZipMap or a classifier node, in the order of its columns."""
    lists = (attribute for attribute in node.attribute if attribute.name.startswith("classlabels"))
    return tuple(label for one in lists for label in (*one.ints, *(text.decode() for text in one.strings)))


def zipmap_classes(graph: Any) -> dict[str, tuple[int | str, ...]]:
    """For each value that a ZipMap makes, its keys."""
    classes: dict[str, tuple[int | str, ...]] = {}
    for node in graph.node:
        if node.op_type == "ZipMap":
            classes[node.output[0]] = class_labels(node)
        elif node.op_type == "Identity" and node.input[0] in classes:
            classes[node.output[0]] = classes[node.input[0]]
    return classes


def one_operator_model() -> bytes:
    """`y = -x`, for a float vector."""
    x, y = ({"name": name, "type": {"tensor_type": {"elem_type": 1}}} for name in "xy")
    graph = {"name": "g", "input": [x], "output": [y], "node": [{"op_type": "Neg", "input": ["x"], "output": ["y"]}]}
    return bytes(_schema().ModelProto(ir_version=8, opset_import=[{"version": 17}], graph=graph).SerializeToString())
