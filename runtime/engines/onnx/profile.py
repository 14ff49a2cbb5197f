"""Turns ONNX Runtime's profile, which has no output names, and its optimised graph into our operators."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import orjson
from onnxruntime.capi import _pybind_state

from modelpool.runtime.core.errors import TooLargeError
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.onnx.divisions import is_check
from modelpool.runtime.engines.onnx.providers import compute_unit, only_cpu
from modelpool.runtime.engines.onnx.sessions import open_session

Event = dict[str, Any]
_HAVE_BODIES = {"If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"}


def last_run(session: Any) -> tuple[list[Event], Event]:
    """Ends the profile. Returns the events of the last run's top-level nodes, and of the run itself."""
    nodes: list[Event] = []
    run = None
    with Path(session.end_profiling()).open("rb") as file:
        for event in (orjson.loads(line.rstrip(b",\r\n")) for line in file if line.startswith(b"{")):
            if event["name"] == "model_run":
                run = event
            elif event["name"].endswith("_kernel_time"):
                if run is not None:
                    nodes, run = [], None
                # An event is written as it ends, so an If or Loop follows the nodes of its body.
                while nodes and nodes[-1]["ts"] >= event["ts"] and event["args"]["op_name"] in _HAVE_BODIES:
                    nodes.pop()
                nodes.append(event)
    if run is None:
        raise TooLargeError(
            "the run has too many steps to trace: ONNX Runtime records a million at most; trace less input"
        )
    return nodes, run


@contextmanager
def recording(optimised: Path | bytes, options: LoadOptions) -> Iterator[Any]:
    """A session can be profiled only once, so each trace opens its own, over the same mapped weights."""
    with tempfile.TemporaryDirectory(prefix="modelpool-") as folder:
        session = open_session(optimised, options, optimised=True, profile_in=Path(folder))
        try:
            yield session
        finally:
            session.end_profiling()


def planned(graph: Any, providers: Sequence[str]) -> list[Operator]:
    """Among several providers, only a run shows which takes an operator."""
    on_cpu = only_cpu(providers)
    return [
        Operator(
            node.op_type,
            node.name or f"{node.op_type}_{index}",  # as the profile names a node that has no name
            [name for name in node.output if name],
            preferred_compute_unit="cpu" if on_cpu else None,
            supported_compute_units=_kernels().get((node.domain, node.op_type), ["cpu"]),
            metadata={"kernel": f"{node.domain or 'ai.onnx'}::{node.op_type}"},
        )
        for index, node in enumerate(graph.node)
        if not is_check(node.name)
    ]


def measured(plan: Sequence[Operator], nodes: Sequence[Event], run: Event) -> Profile:
    by_name = {operator.node_name: operator for operator in plan}
    operators = []
    for event in (event for event in nodes if not is_check(event["name"])):
        name, facts, start = event["name"].removesuffix("_kernel_time"), event["args"], event["ts"] - run["ts"]
        known = by_name.get(name) or Operator(facts["op_name"], name)
        metadata = known.metadata | {
            "provider": facts["provider"],
            "input_shapes": _shapes(facts["input_type_shape"]),
            "output_shapes": _shapes(facts["output_type_shape"]),
            "output_bytes": int(facts["output_size"]),
        }
        unit = compute_unit(facts["provider"])
        units = sorted({unit, *(known.supported_compute_units or ())})
        times = {"start_us": start, "end_us": start + event["dur"]}
        operators.append(
            replace(known, **times, preferred_compute_unit=unit, supported_compute_units=units, metadata=metadata)
        )
    return Profile(operators, run["dur"])


def _shapes(tensors: list[dict[str, list[int]]]) -> list[list[int]]:
    return [shape for tensor in tensors for shape in tensor.values()]


@cache
def _kernels() -> dict[tuple[str, str], list[str]]:
    """For each operator, the compute units that this build has a kernel for."""
    units = defaultdict(set)
    for kernel in _pybind_state.get_all_opkernel_def():
        units[kernel.domain, kernel.op_name].add(compute_unit(kernel.provider))
    return {operator: sorted(found) for operator, found in units.items()}
