"""What a .pte file says of its methods, read without preparing any."""

import struct
from dataclasses import dataclass
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._flatbuffer_program import _flatbuffer_to_program

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, checked_dtype
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.engines.torch_values import SCALAR_TYPES

_DTYPES = {"BYTE": "uint8", "CHAR": "int8", "SHORT": "int16", "INT": "int32", "LONG": "int64"}
_DTYPES |= {"HALF": "float16", "FLOAT": "float32", "DOUBLE": "float64"}
_SEGMENTS_START = struct.Struct("<8x4s12xQ")


@dataclass(frozen=True)
class MethodFacts:
    spec: MethodSpec
    arguments: list[TensorSpec | None]
    """By position. None stands for an argument or result that is always None."""
    results: list[TensorSpec | None]
    axis_orders: dict[str, list[int]]
    """For each input that is a tensor, the order of its axes in memory."""
    instructions: dict[int, Operator]


def read_methods(content: bytes) -> dict[str, MethodFacts]:
    if content[4:6] != b"ET":
        raise LoadError("not an ExecuTorch program: it lacks the ET mark")
    program = _flatbuffer_to_program(content)
    mark, start = _SEGMENTS_START.unpack_from(content)
    end = max((start + segment.offset + segment.size for segment in program.segments if segment.size), default=0)
    if mark.startswith(b"eh") and end > len(content):
        raise LoadError(f"it is cut short: expected {end} bytes, got {len(content)}")
    return {plan.name: _method(plan) for plan in program.execution_plan}


def _method(plan: Any) -> MethodFacts:
    inputs = {f"input_{position}": plan.values[index].val for position, index in enumerate(plan.inputs)}
    outputs = {f"output_{position}": plan.values[index].val for position, index in enumerate(plan.outputs)}
    arguments, results = ([_spec(*pair) for pair in values.items()] for values in (inputs, outputs))
    planned = int(sum(plan.non_const_buffer_sizes[1:]))  # the first entry is reserved
    orders = {name: list(value.dim_order) for name, value in inputs.items() if isinstance(value, schema.Tensor)}
    calls = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
    steps = {index: step for index, call in enumerate(calls) if (step := _step(plan, index, call))}
    takes, gives = tuple(filter(None, arguments)), tuple(filter(None, results))
    spec = MethodSpec(plan.name, takes, gives, planned, keeps_state=_keeps_state(plan, calls, steps))
    return MethodFacts(spec, arguments, results, orders, steps)


def _keeps_state(plan: Any, calls: list[Any], steps: dict[int, Operator]) -> bool:
    """Whether an in-place operator writes to a tensor that is no input, and that no earlier step has made."""
    fresh = set(plan.inputs)
    for index, step in steps.items():
        first, *others = calls[index].args
        if isinstance(calls[index], schema.DelegateCall):
            fresh.update(calls[index].args)  # the file doesn't say which are its outputs
        elif step.operator_name.endswith("_") and first not in fresh:
            return True
        elif first in fresh or not step.operator_name.endswith("et_view"):
            returned = plan.values[others[-1]].val if others else None
            fresh.update(others[-1:], returned.items if isinstance(returned, schema.TensorList) else ())
    return False


def _spec(name: str, value: Any) -> TensorSpec | None:
    if isinstance(value, schema.Null):
        return None
    if not isinstance(value, schema.Tensor):
        (constant,) = vars(value).values()
        if type(constant) not in SCALAR_TYPES:
            raise LoadError(f"{quote(name)} is a list, which can't be an input or output")
        return TensorSpec(name, SCALAR_TYPES[type(constant)], (), constant=constant)
    dtype = checked_dtype(name, _DTYPES.get(value.scalar_type.name, value.scalar_type.name.lower()))
    sizes = tuple(map(int, value.sizes))
    if value.shape_dynamism.name == "STATIC":
        return TensorSpec(name, dtype, sizes)
    # The file has each axis's largest size, but not which of them may vary.
    bounds = sizes if value.shape_dynamism.name == "DYNAMIC_BOUND" else None
    return TensorSpec(name, dtype, tuple(1 if bounds and size == 1 else -1 for size in sizes), max_shape=bounds)


def _step(plan: Any, index: int, call: Any) -> Operator | None:
    if isinstance(call, schema.KernelCall):
        name, unit = plan.operators[call.op_index].name, "cpu"
    elif isinstance(call, schema.DelegateCall):
        name = plan.delegates[call.delegate_index].id
        unit = name.removesuffix("Backend").lower()
    else:
        return None
    return Operator(name, f"instruction_{index}", preferred_compute_unit=unit)
