"""`modelpool inspect`."""

from typing import Annotated, Literal

import typer

from modelpool.runtime.program import load
from modelpool.runtime.specs import TensorSpec
from modelpool.service.cli.arguments import File, TrustModels, model_file
from modelpool.service.cli.operators import print_plan
from modelpool.service.cli.tables import print_table
from modelpool.service.text import printable


def inspect(
    file: File,
    verification: Annotated[Literal["minimal", "full"], typer.Option(case_sensitive=False)] = "minimal",
    trust_models: TrustModels = False,
) -> None:
    """Print a model's methods, inputs, outputs and plan. It needs no server."""
    found = model_file(file)
    with load(found.path, verification=verification, trust=trust_models) as program:
        print(printable(f"{found.path.name}: {program.engine}, {program.weight_bytes / 1e6:.2f} MB"))
        for key, value in program.properties.items():
            print(printable(f"  {key}: {value[:200]}"))
        for method in program.methods.values():
            rows = [
                *(_row("input", spec) for spec in method.inputs),
                *(_row("output", spec) for spec in method.outputs),
            ]
            print_table(f"Method {method.name}", ["", "Name", "Type", "Shape"], rows)
            plan = program.plan(method.name, example=found.example if method is program.method() else None)
            print_plan(f"Plan of {method.name}", plan)


def _row(role: str, spec: TensorSpec) -> list[str]:
    kind = spec.dtype if spec.kind == "tensor" else f"{spec.kind} of {spec.dtype}"
    shape = "any"
    if spec.shape is not None:
        axes = spec.axes or [None] * len(spec.shape)
        shape = f"[{', '.join(axis or str(size) for size, axis in zip(spec.shape, axes, strict=True))}]"
    return [f"optional {role}" if spec.optional else role, spec.name, kind, shape]
