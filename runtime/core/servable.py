"""What can be served."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from typing import Any, Self

from modelpool.runtime.core.errors import DeadlineExceededError, OverloadedError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.methods import no_such_method
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.stats import RunStats
from modelpool.runtime.core.tracing import Operator

_SERIALS = count()


@dataclass(frozen=True)
class Trial:
    """What a version's trial run showed. It outlives the version, so that the next can be compared with it."""

    method: MethodSpec
    sample: Values | None
    """Inputs that ran, if any did."""
    only_nan: frozenset[str] = frozenset()
    """The outputs that held nothing but NaN."""
    handler_sample: Values | None = None
    """For a handler, the made-up inputs that ran, which may be none. An edit is tried on them."""


class Servable(ABC):
    """One version of one model: it has methods, takes jobs and describes itself.

    Only the event loop's thread calls it, except where a method says that it blocks. Whoever uses it holds a lease, and
    the repository closes it after the last.
    """

    name = version = ""
    engine: str
    methods: Mapping[str, MethodSpec]
    properties: Mapping[str, str] = {}
    trial: Trial
    timeout: float
    max_queue: int
    max_batch: int
    warning: str | None = None
    handler: tuple[str, ...] = ()
    """The functions of its handler."""
    members: Sequence[tuple[str, str | None]] = ()
    """The other models that it uses, each with the version that it asks for."""
    task: str | None = None
    task_method: MethodSpec | None = None
    refusal: str | None = None
    """Why the task that its files describe can't be run."""

    def __init__(self) -> None:
        self.stats = RunStats()
        self.serial = next(_SERIALS)
        self.leases = 0
        self.last_used = perf_counter()
        self.last_run: float | None = None
        """When a run last ended, unless there has been none since the last shrink."""

    def lease(self) -> Self:
        self.leases += 1
        return self

    def release(self) -> None:
        self.leases -= 1
        self.last_used = perf_counter()

    def set_limits(self, timeout: float, max_queue: int) -> None:
        self.timeout, self.max_queue = timeout, max_queue

    def method(self, name: str | None = None) -> MethodSpec:
        if name is None:
            return self.trial.method
        if name not in self.methods:
            raise no_such_method(name, self.methods, self.refusal)
        return self.methods[name]

    def likeliest_methods(self) -> list[MethodSpec]:
        """For a caller that names none."""
        return [*filter(None, [self.task_method]), self.method(), *self.methods.values()]

    def problem(self) -> str | None:
        """Why it can't answer now, although it has loaded."""
        return None

    def example(self, method: MethodSpec) -> Values | None:
        """Inputs that have run."""
        return self.trial.sample if method is self.trial.method else None

    async def run(self, job: AwaitedJob) -> Values:
        """For a caller that can afford a coroutine."""
        try:
            async with asyncio.timeout(job.deadline - perf_counter()):
                self.submit(job)
                return await job.answer
        except TimeoutError:
            raise DeadlineExceededError("no answer before the deadline") from None
        finally:
            self.cancel(job)

    def most_at_once(self, inputs: Values) -> int:
        """How many requests with inputs like these `run_at_once` takes."""
        return 0

    def run_at_once(self, method: MethodSpec, stacked: Values, outputs: tuple[str, ...], count: int) -> Values | None:
        """The stacked outputs of `count` stacked requests of one shape, if they can be had on the event loop.

        It needs no lease, since nothing else happens on the loop meanwhile.
        """
        return None

    def _queue_is_full(self) -> OverloadedError:
        return OverloadedError(f"the model's queue is full: max_queue is {self.max_queue} requests; try again shortly")

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many jobs are waiting."""

    @abstractmethod
    def check_room(self) -> None:
        """Raises OverloadedError if `submit` would."""

    @abstractmethod
    def submit(self, job: Job) -> bool:
        """Returns whether the job may take long, in which case the caller withdraws it at its deadline."""

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """The job is not finished after this. Withdrawing one that has finished does nothing."""

    @abstractmethod
    def rows_first(self, job: Job, outputs: Values) -> Values:
        """A job's outputs with its rows on their first axis. Raises if that can't be done."""

    @abstractmethod
    async def plan(self, method: MethodSpec) -> list[Operator]: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """How it is run and was loaded, as the metadata's `pool`, `load` and `properties`."""

    @abstractmethod
    def memory(self) -> dict[str, int | None]:
        """Its `weights_bytes` and `scratch_bytes`. It blocks."""

    @abstractmethod
    def shrinker(self) -> Callable[[], None]:
        """Gives up what is idle, and returns the blocking rest of a shrink, for another thread to call."""

    @abstractmethod
    def close(self) -> None:
        """It blocks."""
