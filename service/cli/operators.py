"""Prints plans and traces as tables."""

from collections.abc import Sequence

from modelpool.runtime.core.tracing import Operator, Trace
from modelpool.service.cli.tables import print_table

_MOST_ROWS = 10


def print_plan(title: str, operators: Sequence[Operator]) -> None:
    rows = [
        [
            index,
            operator.operator_name,
            ", ".join(operator.output_names or ()),
            operator.preferred_compute_unit,
            ", ".join(operator.supported_compute_units or ()),
            _share([operator]),
        ]
        for index, operator in enumerate(operators)
    ]
    print_table(title, ["#", "Operator", "Outputs", "Runs on", "Could run on", "Cost"], rows)


def print_trace(trace: Trace) -> None:
    stages = [
        [f"{stage.name} (in parallel)" if stage.track else stage.name, _milliseconds(stage.end_us - stage.start_us)]
        for stage in trace.stages
    ]
    print_table(f"Trace {trace.id} ({trace.timing})", ["Stage", "ms"], stages)
    rows = [
        [
            operator.operator_name,
            operator.node_name,
            " ".join(map(str, operator.metadata.get("output_shapes", ()))),
            operator.preferred_compute_unit,
            _milliseconds(operator.duration_us),
            _share([operator]),
        ]
        for operator in trace.costliest(_MOST_ROWS)
    ]
    title = f"The costliest of {len(trace.operators)} operators"
    print_table(title, ["Operator", "Node", "Output shapes", "Runs on", "ms", "Cost"], rows)
    types = [
        [name, len(group), _milliseconds(sum(operator.duration_us for operator in group)), _share(group)]
        for name, group in trace.by_type().items()
    ]
    print_table("By type", ["Operator", "Count", "ms", "Cost"], types[:_MOST_ROWS])
    for remark in trace.remarks:
        print(remark)


def _milliseconds(microseconds: float) -> str:
    return f"{microseconds / 1e3:.3f}"


def _share(operators: Sequence[Operator]) -> str | None:
    costs = [operator.estimated_cost for operator in operators if operator.estimated_cost is not None]
    return f"{sum(costs):.1%}" if costs else None
