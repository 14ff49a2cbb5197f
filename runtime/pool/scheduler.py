"""Shares one CPU budget between all pools, and all other heavy work."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

Result = TypeVar("Result")


class Work(NamedTuple):
    run: Callable[[], None]
    """Called on a worker thread. It must not raise."""
    finish: Callable[[], None]
    """Called on the event loop afterwards."""


class Claimant(Protocol):
    usage: float
    """CPU seconds charged so far. The scheduler keeps it."""

    def cpus_wanted(self) -> int:
        """What its next piece of work needs, or 0 if it can start none now."""

    def start(self) -> Work: ...


class Scheduler:
    """Gives free CPUs to the waiting claimant that has used the least. Only the event loop's thread calls it."""

    def __init__(
        self, cpus: int, clock: Callable[[], float] = time.perf_counter, max_queue_bytes: float = math.inf
    ) -> None:
        self.cpus = cpus
        self.max_queue_bytes = max_queue_bytes
        """For each pool."""
        self._free = cpus
        self._clock = clock
        self._waiting: dict[Claimant, None] = {}
        self._least_usage = 0.0
        self._chores = _Chores()
        self._threads = ThreadPoolExecutor(cpus, "modelpool-run")

    def wake(self, claimant: Claimant) -> None:
        """Say that a claimant may have work to start."""
        # Idle time earns no credit, or a pool back from a long rest would shut the others out.
        claimant.usage = max(claimant.usage, self._least_usage)
        self._waiting[claimant] = None
        self._dispatch()

    def compute(self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        """Runs a function on one CPU of the budget, such as to decode a large body. Cancelling skips it if it waits."""
        future = self._chores.add(function)
        self.wake(self._chores)
        return future

    def close(self) -> None:
        self._threads.shutdown()

    def _dispatch(self) -> None:
        while self._free and self._waiting:
            claimant = min(self._waiting, key=lambda candidate: candidate.usage)
            cpus = min(claimant.cpus_wanted(), self.cpus)
            if not cpus:
                del self._waiting[claimant]
                continue
            if cpus > self._free:
                return  # nobody overtakes, or a wide run would never find its CPUs free together
            self._free -= cpus
            self._least_usage = claimant.usage
            self._threads.submit(self._run, asyncio.get_running_loop(), claimant, claimant.start(), cpus)

    def _run(self, loop: asyncio.AbstractEventLoop, claimant: Claimant, work: Work, cpus: int) -> None:
        started = self._clock()
        work.run()
        ended = claimant, work, cpus, self._clock() - started
        try:
            loop.call_soon_threadsafe(self._finish, *ended)
        except RuntimeError:  # the loop has closed, as a test client's does after each request
            self._free += cpus
            with suppress(RuntimeError):
                work.finish()

    def _finish(self, claimant: Claimant, work: Work, cpus: int, seconds: float) -> None:
        self._free += cpus
        claimant.usage += cpus * seconds
        work.finish()
        self.wake(claimant)


class _Chores:
    """Heavy work that is no model's run. Together it gets the share of one model."""

    def __init__(self) -> None:
        self.usage = 0.0
        self._waiting: dict[asyncio.Future[Any], Callable[[], Any]] = {}

    def add(self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda done: self._waiting.pop(done, None))
        self._waiting[future] = function
        return future

    def cpus_wanted(self) -> int:
        return min(1, len(self._waiting))

    def start(self) -> Work:
        future = next(iter(self._waiting))
        function, outcomes = self._waiting.pop(future), []

        def run() -> None:
            try:
                outcomes.append((future.set_result, function()))
            except Exception as error:  # noqa: BLE001 - handed to the caller
                outcomes.append((future.set_exception, error))

        def finish() -> None:
            settle, outcome = outcomes.pop()
            if not future.done():
                settle(outcome)

        return Work(run, finish)
