"""`modelpool inspect`."""

from itertools import groupby
from pathlib import Path
from typing import Annotated, Literal

import typer

from modelpool.runtime.core.specs import TensorSpec
from modelpool.runtime.library.load import load
from modelpool.runtime.sources.layout import one_version
from modelpool.service.cli.arguments import File, TrustModels, cache_for
from modelpool.service.cli.operators import print_plan
from modelpool.service.cli.tables import print_table
from modelpool.service.formats.terminal import printable

_FROZEN_SHOWN = 3


def inspect(
    file: File,
    verification: Annotated[Literal["minimal", "full"], typer.Option(case_sensitive=False)] = "minimal",
    trainable: Annotated[bool, typer.Option("--trainable", help="Print the trainable plan instead.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="With --trainable: how many layers. Default: all.")] = None,
    trust_models: TrustModels = False,
) -> None:
    """Print a model's methods, inputs, outputs and plan. It needs no server."""
    found = one_version(file).manifest
    if trainable or layers:
        _print_trainable(found.main, layers)
        return
    kept = cache.folder if (cache := cache_for(found)) else None
    with load(found.main, verification=verification, trust=trust_models, cache_dir=kept) as program:
        print(printable(f"{found.main.name}: {program.engine}, {program.weight_bytes / 1e6:.2f} MB"))
        for key, value in program.properties.items():
            print(printable(f"  {key}: {value[:200]}"))
        for method in program.methods.values():
            rows = [
                *(_row("input", spec) for spec in method.inputs),
                *(_row("output", spec) for spec in method.outputs),
            ]
            print_table(f"Method {method.name}", ["", "Name", "Type", "Shape"], rows)
            plan = program.plan(method.name, example=found.example if method is program._info.bare else None)
            print_plan(f"Plan of {method.name}", plan)


def _print_trainable(path: Path, layers: int | None) -> None:
    from modelpool.runtime.tools.training.learner import format_of

    for stop, placements in format_of(path).describe(path, layers):
        rows: list[list[object]] = []
        for trained, group in groupby(placements, lambda line: line.functions is not None):
            lines = list(group)
            if not trained and len(lines) > 2 * _FROZEN_SHOWN:
                hidden, lines = lines[:-_FROZEN_SHOWN], lines[-_FROZEN_SHOWN:]
                rows.append([f"{hidden[0].index}-{hidden[-1].index}", f"{len(hidden)} operators", hidden[0].runs_on])
            rows += [[one.index, one.operator, one.runs_on, one.functions, one.weights or None] for one in lines]
        columns = ["#", "Operator", "Runs on", "Forward and backward", "Trained weights"]
        print_table(f"Trainable plan of {path.name}", columns, rows)
        print(printable(f"{sum(line.weights for line in placements):,} weights can be trained; {stop}."))


def _row(role: str, spec: TensorSpec) -> list[str]:
    kind = spec.dtype if spec.kind == "tensor" else f"{spec.kind} of {spec.dtype}"
    shape = "any"
    if spec.shape is not None:
        axes = spec.axes or [None] * len(spec.shape)
        shape = f"[{', '.join(axis or str(size) for size, axis in zip(spec.shape, axes, strict=True))}]"
    return [f"optional {role}" if spec.optional else role, spec.name, kind, shape]
