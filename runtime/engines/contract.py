"""What an engine must supply: a module with a `load` function, a Model and a Runner.

Callers have checked names, shapes and types against the Model's specs before a Runner sees them.
An engine translates its runtime's exceptions into ours, and keeps the cause.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias

from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.mlflow import MlflowModel
from modelpool.runtime.system.cache import Cache

Verification: TypeAlias = Literal["minimal", "full"]
_RANDOM = re.compile("rand|dropout|bernoulli|multinomial|uniform|gauss|gumbel|poisson|exponential|normal(?!i)", re.I)


@dataclass(frozen=True)
class LoadOptions:
    verification: Verification = "minimal"
    threads: int = 1
    cache: Cache | None = None
    max_scratch: int | None = None
    """A cap on the scratch memory of all the engine's runs together, if it can have one."""
    isolate: bool = False
    trust: bool = False
    providers: tuple[str, ...] = ()
    device: str = "cpu"
    precision: str = "float32"
    columns: tuple[str, ...] = ()
    column_types: tuple[tuple[str, str], ...] = ()
    files: tuple[Path, ...] = ()
    """Other files that it needs, such as its owner's modules. A worker gets a copy of them beside the model's."""
    home: Path | None = None
    """In a worker, the folder of those copies."""
    wraps: tuple[MethodSpec, ...] = ()
    """For a handler, the methods of the model that it wraps, the default first."""
    wrapped_file: bytes | None = None
    """That model as ONNX, if it is so quick that the worker should run a copy, and save a request its second trip."""
    mlflow: MlflowModel | None = None

    def declared_columns(self) -> list[str]:
        """Every column that the settings or an MLflow signature name."""
        return [*self.columns, *dict(self.column_types), *(self.mlflow.column_types if self.mlflow else ())]


class HandlerSignature(NamedTuple):
    functions: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    examples: Values
    """For the inputs whose annotations suggest one."""
    models_method: str | None
    """The method that runs if there is no `before` to choose one."""
    after_reads: frozenset[str] | None
    """None if it takes every value."""
    answers_alone: bool
    """Whether its worker can take a request all the way."""


class Batching(NamedTuple):
    is_safe: bool
    reason: str
    can_be_forced: bool = True


class Runner(ABC):
    """One clone's state. One thread calls it at a time, except for `interrupt`."""

    step_ends: Mapping[str, float] = {}
    """For a handler, when each step of the last run ended."""

    @abstractmethod
    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        """The named outputs, in memory that the caller owns."""

    @abstractmethod
    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """The same outputs, from a run that is timed once it is warm."""

    def clear_intermediates(self) -> None:
        """Let go of the tensors that the last run left behind."""

    def shrink(self) -> None:
        """Free this clone's own scratch memory."""

    def interrupt(self) -> None:
        """Stop the run in progress, if the runtime can."""

    def close(self) -> None:
        """Free what dropping the last reference would not."""


class Model(ABC):
    """Loaded weights. Any thread may call it, and it outlives its runners."""

    methods: Mapping[str, MethodSpec]
    properties: Mapping[str, str] = {}
    shares_weights: bool = True
    bounded_cost: bool = False
    """Whether the inputs' shapes, whatever their values, fix how long a run takes."""
    batching: Batching | None = None
    """For an engine that knows whether rows stay apart, so that no probe is needed. Such a run uses one thread."""
    example: Values | None = None
    """Inputs that run, where made-up ones might not."""
    keeps_no_state: bool = False
    """Whether that needs no check."""
    handler: HandlerSignature | None = None

    @abstractmethod
    def runner(self) -> Runner: ...

    @abstractmethod
    def plan(self, method: str) -> list[Operator]:
        """The operators that will run, as far as that is known without running them."""

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        """The step that carries values across rows, if the graph can be read and has one. See `crossings.py`."""
        return None

    def draws_at_random(self, method: str) -> bool:
        """Whether a method that has run changes its answer with no state. Fused operators go by their parts' names."""
        return any(_RANDOM.search(f"{one.operator_name} {one.metadata.get('fuses', '')}") for one in self.plan(method))

    def scratch_bytes(self) -> int | None:
        """The scratch memory that the runtime holds between runs, if it says."""
        return None

    def shrink(self) -> None:
        """Free the scratch memory that clones share. Runs may be in progress."""

    def prepare(self, method: str) -> None:
        """Do now what the method's first run would otherwise have to."""

    def close(self) -> None:
        """Free what dropping the last reference would not."""


class WorkerModel(Model, Runner):
    """For an engine that needs workers. Each loads its own and has one thread, so the model is its own clone."""

    shares_weights = False

    def runner(self) -> Runner:
        return self


class EngineModule(Protocol):
    def load(self, source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
        """In a worker, the source is always a path, to files that won't change."""
