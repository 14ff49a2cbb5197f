"""What training asks of a model format."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from modelpool.runtime.core.specs import Array, MethodSpec
from modelpool.runtime.engines import choose_engine
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.releases.training_records import TrainingOptions, learner_for
from modelpool.runtime.tools.training.data import Dataset
from modelpool.runtime.tools.training.objectives import Objective


@dataclass(frozen=True)
class Placement:
    """One line of a trainable plan."""

    index: int
    operator: str
    runs_on: str
    functions: str | None = None
    """The name of its forward and backward functions, if gradients pass through it."""
    weights: int = 0


class Learner(Protocol):
    """`rows` are positions in the data that `accept` was given."""

    method: MethodSpec

    def accept(self, data: Dataset) -> Objective:
        """Raises if the data doesn't suit the model."""

    def prepare(self) -> Iterator[int]:
        """Work that is done once for each row. Yields how many are done."""

    def learn(self, rows: Array) -> float:
        """One step. Returns the loss before it."""

    def outputs(self, rows: Array) -> Array:
        """The model's values for these rows, as the objective takes them: logits or predictions."""

    def keep(self) -> None:
        """Remember the weights as they are now."""

    def export(self) -> bytes:
        """The model file, with the kept weights."""


class Format(Protocol):
    def describe(self, path: Path, layers: int | None) -> list[tuple[str, list[Placement]]]:
        """For each trainable plan, where it stops and its lines."""

    def open_learner(self, path: Path, options: TrainingOptions, cpus: int) -> Learner: ...


def format_of(path: Path) -> Format:
    engine = choose_engine(path, None)
    learner = learner_for(engine.name)
    engine.check(path, LoadOptions())
    return cast(Format, import_module(f"{__package__}.{learner}"))
