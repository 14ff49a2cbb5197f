"""What an engine must supply: a module with a `load` function, a Model and a Runner.

Callers have checked names, shapes and types against the Model's specs before a Runner sees them.
An engine translates its runtime's exceptions into ours, and keeps the cause.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias

from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines.mlflow import MlflowModel

if TYPE_CHECKING:  # a worker has only the standard library and numpy
    from modelpool.runtime.system.cache import Cache, Entry, EnvironmentCache

Verification: TypeAlias = Literal["minimal", "full"]
_RANDOM = re.compile("rand|dropout|bernoulli|multinomial|uniform|gauss|gumbel|poisson|exponential|normal(?!i)", re.I)


@dataclass(frozen=True)
class Environment:
    """A virtual environment for a version's workers."""

    entry: "Entry"
    python: str
    """Its version."""
    packages: Mapping[str, str]
    origin: str
    """The name of the file that asked for it."""

    @property
    def minor_python(self) -> str:
        """Such as 3.11."""
        return ".".join(self.python.split(".")[:2])

    @property
    def executable(self) -> Path:
        return self.entry.folder / "bin" / "python"


@dataclass(frozen=True)
class LoadOptions:
    verification: Verification = "minimal"
    threads: int = 1
    cache: "Cache | None" = None
    environments: "EnvironmentCache | None" = None
    """Without it, they are kept in the user's cache folder."""
    environment: Environment | None = None
    """The version's own, if the server's doesn't satisfy it."""
    max_scratch: int | None = None
    """A cap on the scratch memory of all the engine's runs together, if it can have one."""
    isolate: bool = False
    trust: bool = False
    providers: tuple[str, ...] = ()
    device: str = "cpu"
    precision: str = "float32"
    quantised: Path | None = None
    """For int8, a calibrated graph to run in place of the model's own."""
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
    concurrency: int = 1
    """For a handler, how many calls of its plain functions may run at once."""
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
    is_async: bool
    """Whether any of its functions is."""
    yields: bool
    """Whether its last function is a generator."""
    takes_state: bool


class Batching(NamedTuple):
    is_safe: bool
    reason: str
    can_be_forced: bool = True


class EngineState(NamedTuple):
    """One caller's copy of what an engine keeps between runs."""

    run: Callable[[str, Values, Sequence[str]], Values]
    size: Callable[[], int]


class Runner(ABC):
    """One clone's state. One thread calls it at a time, except for `interrupt`."""

    step_ends: Mapping[str, float] = {}
    """For a handler, when each step of the last run ended."""
    state_bytes = 0
    """What the engine keeps for this clone between runs."""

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

    def is_waiting(self) -> bool:
        """For any thread: whether the run in progress is using no CPU just now."""
        return False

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
    may_wait: bool = False
    """Whether it is a user's code, which may wait for the network."""
    has_one_worker: bool = False
    """Whether it holds streams or state for its callers, whose later calls must then reach the same process."""
    handler: HandlerSignature | None = None

    @abstractmethod
    def runner(self) -> Runner: ...

    def wide_runner(self, threads: int) -> Runner | None:
        """One that uses this many threads, if the runtime can have one with no second copy of the weights."""
        return None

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

    def new_state(self) -> EngineState:
        """For the methods that keep state. The model's own runs of those are only ever for a trace."""
        raise NotImplementedError


class EngineModule(Protocol):
    def load(self, source: Path | bytes, options: LoadOptions, phases: Phases) -> Model:
        """In a worker, the source is always a path, to files that won't change."""
