"""Shares one CPU budget between all pools."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol


class Work(Protocol):
    def run(self) -> None:
        """Called on a worker thread. It must not raise."""

    def finish(self) -> None:
        """Called on the event loop afterwards."""


class Claimant(Protocol):
    usage: float
    """CPU seconds charged so far. The scheduler keeps it."""

    def cpus_wanted(self) -> int:
        """What its next piece of work needs, or 0 if it can start none now."""

    def start(self) -> Work: ...


class Scheduler:
    """Gives free CPUs to the waiting pool that has used the least. Only the event loop's thread calls it."""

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
        self._threads = ThreadPoolExecutor(cpus, "modelpool-run")

    def wake(self, claimant: Claimant) -> None:
        """Say that a pool may have work to start."""
        # Idle time earns no credit, or a pool back from a long rest would shut the others out.
        claimant.usage = max(claimant.usage, self._least_usage)
        self._waiting[claimant] = None
        self._dispatch()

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
        loop.call_soon_threadsafe(self._finish, claimant, work, cpus, self._clock() - started)

    def _finish(self, claimant: Claimant, work: Work, cpus: int, seconds: float) -> None:
        self._free += cpus
        claimant.usage += cpus * seconds
        work.finish()
        self.wake(claimant)
