"""A `pipeline.toml`, as its owner wrote it."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.settings import explain, read_toml, respell
from modelpool.runtime.sources.places import PIPELINE

MAX_STEPS = 100


class StepDefinition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    name: str = ""
    method: str | None = None
    version: Annotated[str, BeforeValidator(str)] | None = None
    inputs: dict[str, str] = {}
    """The pipeline's name for each of the step's own that differs."""
    outputs: dict[str, str] = {}


class Definition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    outputs: list[str] | None = Field(None, min_length=1)
    step: list[StepDefinition] = Field(min_length=1, max_length=MAX_STEPS)


def read_definition(path: Path) -> Definition:
    written = read_toml(path)
    if not isinstance(steps := written.get("step"), list) or not all(isinstance(one, dict) for one in steps):
        raise LoadError(f"{path.name}: each step must begin with the line [[step]]")
    try:
        definition = Definition.model_validate(written | {"step": [*map(_step, steps, range(1, len(steps) + 1))]})
    except ValidationError as error:
        raise LoadError(f"{path.name}: {explain(error, Definition, 'key')}") from error
    names = [step.name or step.model for step in definition.step]
    for number, (step, name) in enumerate(zip(definition.step, names, strict=True), 1):
        step.name = name if names.count(name) == 1 else f"{name} (step {number})"
    return definition


def _step(written: dict[str, object], number: int) -> StepDefinition:
    try:
        return StepDefinition.model_validate(respell(written))
    except ValidationError as error:
        raise LoadError(f"{PIPELINE}, step {number}: {explain(error, StepDefinition, 'key')}") from error
