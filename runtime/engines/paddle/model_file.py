"""What Paddle's files say. Its predictor knows no shapes before a run, and loads parameters that are cut short."""

import json
import math
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from paddle.base.proto import framework_pb2

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, TensorSpec, numpy_dtype

_TYPES = (
    ("t_bool", "BOOL", "bool"),
    ("t_i8", "INT8", "int8"),
    ("t_ui8", "UINT8", "uint8"),
    ("t_i16", "INT16", "int16"),
    ("t_i32", "INT32", "int32"),
    ("t_i64", "INT64", "int64"),
    ("t_f16", "FP16", "float16"),
    ("t_bf16", "BF16", "bfloat16"),
    ("t_f32", "FP32", "float32"),
    ("t_f64", "FP64", "float64"),
)
_BY_JSON_NAME = {f"0.{name}": dtype for name, _, dtype in _TYPES}
_BY_NUMBER = {getattr(framework_pb2.VarType, name): dtype for _, name, dtype in _TYPES}


@dataclass(frozen=True)
class Description:
    method: MethodSpec
    parameters: dict[str, TensorSpec]
    operator_names: list[str]


def describe(path: Path) -> Description:
    content = path.read_bytes()
    return _from_json(json.loads(content)) if path.suffix.lower() == ".json" else _from_protobuf(content)


def check_parameters(path: Path, expected: dict[str, TensorSpec]) -> None:
    """The file holds the tensors in the order of their names, and nothing else."""
    with path.open("rb") as file:
        stored = _stored_tensors(file)
        for name, spec in sorted(expected.items()):
            if next(stored, None) != (spec.dtype, spec.shape):
                raise LoadError(f"{path.name} is cut short, or another model's: it lacks {quote(name)}")
        if file.tell() != (size := path.stat().st_size):
            raise LoadError(f"{path.name} is cut short, or another model's: expected {file.tell()} bytes, got {size}")


def _stored_tensors(file: BinaryIO) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each has two versions with a count of levels between them, then its description, then its values."""
    head = struct.Struct("<16xi")
    while len(start := file.read(head.size)) == head.size:
        tensor = framework_pb2.VarType.TensorDesc.FromString(file.read(*head.unpack(start)))
        dtype = _BY_NUMBER[tensor.data_type]
        file.seek(math.prod(tensor.dims) * numpy_dtype(dtype).itemsize, os.SEEK_CUR)
        yield dtype, tuple(tensor.dims)


def _from_json(document: Any) -> Description:
    def spec(name: str, value: Any) -> TensorSpec:
        kind, shape, *_ = value["TT"]["D"]
        return TensorSpec(name, _BY_JSON_NAME[kind["#"]], tuple(shape))

    inputs: list[TensorSpec] = []
    outputs: list[TensorSpec] = []
    parameters, names = {}, []
    for operator in document["program"]["regions"][0]["blocks"][0]["ops"]:
        kind = operator["#"].rpartition(".")[2]
        if kind == "p":
            parameters[operator["A"][3]] = spec(operator["A"][3], operator["O"])
        elif kind in ("data", "feed", "fetch"):
            name = next(attribute["AT"]["D"] for attribute in operator["A"] if attribute["N"] == "name")
            (outputs if kind == "fetch" else inputs).append(spec(name, operator["O"][0]))
        else:
            names.append(kind)
    return Description(MethodSpec(DEFAULT_METHOD, tuple(inputs), tuple(outputs)), parameters, names)


def _from_protobuf(content: bytes) -> Description:
    block = framework_pb2.ProgramDesc.FromString(content).blocks[0]
    tensors = {one.name: one.type.dense_tensor.tensor for one in block.vars if one.type.HasField("dense_tensor")}

    def spec(name: str) -> TensorSpec:
        return TensorSpec(name, _BY_NUMBER[tensors[name].data_type], tuple(tensors[name].dims))

    inputs = tuple(spec(one.outputs[0].arguments[0]) for one in block.ops if one.type == "feed")
    outputs = tuple(spec(one.inputs[0].arguments[0]) for one in block.ops if one.type == "fetch")
    parameters = {one.name: spec(one.name) for one in block.vars if one.persistable and one.name in tensors}
    names = [one.type for one in block.ops if one.type not in ("feed", "fetch")]
    return Description(MethodSpec(DEFAULT_METHOD, inputs, outputs), parameters, names)
