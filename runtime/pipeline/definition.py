"""A `pipeline.toml`, as its owner wrote it."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.settings import explain, respell

FILE = "pipeline.toml"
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


def is_a_pipeline(path: Path) -> bool:
    """A model named pipeline has a settings file of this name too."""
    try:
        return path.name.lower() == FILE and b"step" in path.read_bytes().replace(b"\0", b"").lower()
    except OSError:
        return False


def read_definition(path: Path) -> Definition:
    try:
        written = respell(tomllib.loads(path.read_text("utf-8-sig")))
        if not isinstance(steps := written.get("step"), list) or not all(isinstance(one, dict) for one in steps):
            raise LoadError(f"{path.name}: each step must begin with the line [[step]]")
        definition = Definition.model_validate(written | {"step": [*map(_step, steps, range(1, len(steps) + 1))]})
    except ValidationError as error:
        raise LoadError(f"{path.name}: {explain(error, Definition, 'key')}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise LoadError(f"{path.name}: not valid TOML in UTF-8: {error}") from error
    except OSError as error:
        raise LoadError(f"{path.name}: {error.strerror}") from error
    names = [step.name or step.model for step in definition.step]
    for number, (step, name) in enumerate(zip(definition.step, names, strict=True), 1):
        step.name = name if names.count(name) == 1 else f"{name} (step {number})"
    return definition


def _step(written: dict[str, object], number: int) -> StepDefinition:
    try:
        return StepDefinition.model_validate(respell(written))
    except ValidationError as error:
        raise LoadError(f"{FILE}, step {number}: {explain(error, StepDefinition, 'key')}") from error
