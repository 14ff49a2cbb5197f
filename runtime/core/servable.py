"""What can be served, and the handle by which it is lent out."""

import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass
from time import perf_counter
from typing import Self

from modelpool.runtime.core.errors import DeadlineExceededError, OverloadedError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.state import State


@dataclass
class Limits:
    """All the parts of a version share one, so that an edit of its settings reaches them with no reload."""

    timeout: float
    max_queue: int

    def check_queue(self, waiting: int) -> None:
        if waiting >= self.max_queue:
            raise OverloadedError(
                f"the model's queue is full: max_queue is {self.max_queue} requests; try again shortly"
            )


class Servable(ABC):
    """Describes itself, and takes jobs: a pool, steps around pools, or a router. Only the event loop calls it."""

    info: ModelInfo

    @abstractmethod
    def submit(self, job: Job) -> bool:
        """Returns whether the job may take long, in which case the caller cancels it at its deadline.

        Raises OverloadedError if the queue is full.
        """

    def merge_limit(self, method: MethodSpec) -> int:
        """The most rows in a job that is merged from several requests, or 0 if it takes no such job now.

        Each request's part of the answer is what it would get alone. If that can't be promised, the job fails.
        """
        return 0

    @abstractmethod
    def cancel(self, job: Job) -> None:
        """The job is not finished after this. Cancelling one that has finished does nothing."""

    @abstractmethod
    def close(self) -> None:
        """Frees what it owns. It blocks, so another thread calls it, after the last job."""


class ServableHandle:
    """One version of one model. Whoever uses it holds a lease, and the repository closes it after the last."""

    def __init__(self, name: str, version: str, servable: Servable, limits: Limits) -> None:
        self.name, self.version, self.servable, self.limits = name, version, servable, limits
        self.leases = 0
        self.sessions = 0
        """How many of the leases are theirs."""
        self.last_used = perf_counter()

    @property
    def info(self) -> ModelInfo:
        return self.servable.info

    def lease(self) -> Self:
        self.leases += 1
        return self

    def release(self) -> None:
        self.leases -= 1
        self.last_used = perf_counter()


async def run_job(servable: Servable, job: AwaitedJob) -> Values:
    """For a caller that can afford a coroutine. The job begins with no state, and leaves none."""
    job.state = state = State()
    try:
        async with asyncio.timeout(job.deadline - perf_counter()):
            servable.submit(job)
            return await job.answer
    except TimeoutError:
        raise DeadlineExceededError("no answer before the deadline") from None
    finally:
        servable.cancel(job)
        state.close()
