"""Reads the event tracer's dump. ExecuTorch's own reader would start a compiler for each one."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from modelpool.runtime.core.tracing import Operator, Profile

# Where each field's offset lies in its table's index, from etdump_schema_flatcc.fbs.
_RUNS, _EVENTS, _PROFILE_EVENT = 6, 10, 4
_NAME, _INSTRUCTION, _DELEGATE_NAME, _START, _END = 4, 8, 12, 16, 18
_SIZE_PREFIX = 4


class _Event(NamedTuple):
    name: str
    delegate_name: str
    instruction: int
    start_ns: int
    end_ns: int


def last_run(dump: bytes, instructions: dict[int, Operator]) -> Profile:
    """A delegate that reports its own operators is shown as those."""
    events = _last_events(dump)
    run = next(event for event in events if event.name == "Method::execute")
    inner: defaultdict[int, list[_Event]] = defaultdict(list)
    operators = []
    for event in events:  # each is written as it ends
        if event.delegate_name:
            inner[event.instruction].append(event)
        elif event.name in ("OPERATOR_CALL", "DELEGATE_CALL"):
            operator = instructions[event.instruction]
            for step in inner.pop(event.instruction, [event]):
                start, end = ((time - run.start_ns) / 1e3 for time in (step.start_ns, step.end_ns))
                name = step.delegate_name.partition(" #")[0] or operator.operator_name
                operators.append(replace(operator, operator_name=name, start_us=start, end_us=end))
    return Profile(operators, (run.end_ns - run.start_ns) / 1e3)


def _last_events(dump: bytes) -> list[_Event]:
    root = _follow(Table(dump, 0), _SIZE_PREFIX)
    holders = _children(_children(root, _RUNS)[-1], _EVENTS)
    tables = (_follow(holder, holder.Pos + at) for holder in holders if (at := holder.Offset(_PROFILE_EVENT)))
    return [
        _Event(
            _text(table, _NAME),
            _text(table, _DELEGATE_NAME),
            table.GetSlot(_INSTRUCTION, -1, number_types.Int32Flags),
            table.GetSlot(_START, 0, number_types.Uint64Flags),
            table.GetSlot(_END, 0, number_types.Uint64Flags),
        )
        for table in tables
    ]


def _follow(table: Table, position: int) -> Table:
    return Table(table.Bytes, table.Indirect(position))


def _children(table: Table, field: int) -> list[Table]:
    at = table.Offset(field)
    return [_follow(table, table.Vector(at) + 4 * index) for index in range(table.VectorLen(at))]


def _text(table: Table, field: int) -> str:
    return str(table.String(table.Pos + at).decode()) if (at := table.Offset(field)) else ""
