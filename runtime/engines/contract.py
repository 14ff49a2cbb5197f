"""What an engine must supply: a module with a `load` function, a Model and a Runner.

Callers have checked names, shapes and types against the Model's specs before a Runner sees them.
An engine translates its runtime's exceptions into ours, and keeps the cause.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from modelpool.runtime.phases import Phases
from modelpool.runtime.specs import MethodSpec, Values

Verification: TypeAlias = Literal["minimal", "full"]


@dataclass(frozen=True)
class LoadOptions:
    verification: Verification = "minimal"
    threads: int = 1


class Runner(ABC):
    """One clone's state. One thread calls it at a time, except for `interrupt`."""

    @abstractmethod
    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        """The named outputs, in memory that the caller owns."""

    def interrupt(self) -> None:  # noqa: B027 - optional
        """Stop the run in progress, if the runtime can."""

    def close(self) -> None:  # noqa: B027 - optional
        """Free what dropping the last reference would not."""


class Model(ABC):
    """Loaded weights. Any thread may call it, and it outlives its runners."""

    methods: Mapping[str, MethodSpec]
    properties: Mapping[str, str] = {}
    shares_weights: bool = True
    bounded_cost: bool = False
    """Whether the inputs' shapes, whatever their values, fix how long a run takes."""

    @abstractmethod
    def runner(self) -> Runner: ...

    def prepare(self, method: str) -> None:  # noqa: B027 - optional
        """Do now what the method's first run would otherwise have to."""

    def close(self) -> None:  # noqa: B027 - optional
        """Free what dropping the last reference would not."""


class EngineModule(Protocol):
    def load(self, source: Path | bytes, options: LoadOptions, phases: Phases) -> Model: ...
