"""Shares one CPU budget between all pools, and all other heavy work."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from modelpool.runtime.batching.mailbox import Mailbox

Result = TypeVar("Result")
_LOOP_WINDOW, _BUSY_LOOP = 0.05, 0.7
_SECONDS_BETWEEN_LOOKS, _MOST_THAT_WAIT = 0.002, 4096
_SECONDS_CROWDED = 2


class Work(NamedTuple):
    run: Callable[[], None]
    """Called on a worker thread. It must not raise."""
    finish: Callable[[], None]
    """Called on the event loop afterwards."""
    give_way: Callable[[], None] | None = None
    """For work that is only on spare capacity: makes it end early."""
    await_elsewhere: Callable[[Callable[[bool], None]], None] | None = None
    """For work that another process has begun. It calls back later, with whether `run` would now end at once."""
    is_waiting: Callable[[], bool] | None = None
    """For a user's code, which may wait for the network. Once it is seen to, others get its CPUs."""


class Claimant(Protocol):
    usage: float
    """CPU seconds charged so far. The scheduler keeps it."""

    def has_only_spare_work(self) -> bool: ...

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
        self.mailbox: Mailbox | None = None
        self._free = cpus
        self._clock = clock
        self._waiting: dict[Claimant, None] = {}
        self._least_usage, self._crowded_until = 0.0, -math.inf
        self._giving_way: set[Callable[[], None]] = set()
        self._loop_watch, self._is_loop_busy = (clock(), time.thread_time()), False
        self._chores = _Chores()
        self._threads = ThreadPoolExecutor(cpus, "modelpool-run")
        self._may_wait: dict[Work, int] = {}
        """The CPUs that such work still holds."""
        self._waiting_threads, self._is_looking = ThreadPoolExecutor(_MOST_THAT_WAIT, "modelpool-wait"), False

    def wake(self, claimant: Claimant) -> None:
        """Say that a claimant may have work to start."""
        # Idle time earns no credit, or a pool back from a long rest would shut the others out.
        claimant.usage = max(claimant.usage, self._least_usage)
        self._waiting[claimant] = None
        if not self._free and not claimant.has_only_spare_work():
            self._crowded_until = self._clock() + _SECONDS_CROWDED
        self._dispatch()

    def has_idle(self, cpus: int) -> bool:
        """Whether that many are free, and nobody has lately had to wait for one."""
        return self._free >= cpus and self._clock() > self._crowded_until

    def compute(self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        """Runs a function on one CPU of the budget, such as to decode a large body. Cancelling skips it if it waits."""
        future = self._chores.add(function)
        self.wake(self._chores)
        return future

    def has_spare_capacity(self) -> bool:
        """Whether a CPU is free, and the event loop has lately been idle for a fair share of its time."""
        if (passed := self._clock() - self._loop_watch[0]) > _LOOP_WINDOW:
            self._is_loop_busy = time.thread_time() - self._loop_watch[1] > _BUSY_LOOP * passed
            self._loop_watch = self._clock(), time.thread_time()
        return self._free > 0 and not self._is_loop_busy

    def close(self) -> None:
        self._threads.shutdown()
        self._waiting_threads.shutdown()

    def _dispatch(self) -> None:
        while (self._free or self._giving_way) and self._waiting:
            claimant = min(self._waiting, key=lambda candidate: (candidate.has_only_spare_work(), candidate.usage))
            cpus = min(claimant.cpus_wanted(), self.cpus)
            if not cpus:
                del self._waiting[claimant]
                continue
            if cpus > self._free:
                if self._giving_way and not claimant.has_only_spare_work():
                    self._giving_way.pop()()
                break  # nobody overtakes, or a wide run would never find its CPUs free together
            self._free -= cpus
            self._least_usage = claimant.usage
            if (work := claimant.start()).give_way:
                self._giving_way.add(work.give_way)
            if work.is_waiting:
                self._may_wait[work] = cpus
            if work.await_elsewhere:
                work.await_elsewhere(partial(self._resume, claimant, work, cpus, self._clock()))
            else:
                self._submit(claimant, work, cpus)
        if self._waiting and self._may_wait and not self._is_looking:
            self._is_looking = True
            asyncio.get_running_loop().call_soon(self._take_cpus_that_wait)

    def _take_cpus_that_wait(self) -> None:
        """Only while someone lacks a CPU, since looking costs a system call or two."""
        if not any(claimant.cpus_wanted() for claimant in self._waiting):
            self._is_looking = False
            return
        for work in [work for work in self._may_wait if work.is_waiting and work.is_waiting()]:
            self._free += self._may_wait.pop(work)
        self._dispatch()
        asyncio.get_running_loop().call_later(_SECONDS_BETWEEN_LOOKS, self._take_cpus_that_wait)

    def _submit(self, claimant: Claimant, work: Work, cpus: int) -> None:
        threads = self._waiting_threads if work.is_waiting else self._threads
        threads.submit(self._run, asyncio.get_running_loop(), claimant, work, cpus)

    def _release(self, work: Work, cpus: int) -> None:
        self._free += self._may_wait.pop(work, 0) if work.is_waiting else cpus

    def _resume(self, claimant: Claimant, work: Work, cpus: int, started: float, ends_at_once: bool) -> None:
        claimant.usage += cpus * (self._clock() - started)
        if ends_at_once:
            work.run()
            self._finish(claimant, work, cpus, 0)
        else:
            self._submit(claimant, work, cpus)

    def _run(self, loop: asyncio.AbstractEventLoop, claimant: Claimant, work: Work, cpus: int) -> None:
        started = self._clock()
        work.run()
        finish = partial(self._finish, claimant, work, cpus, self._clock() - started)
        try:
            # With no other run to wait behind, the mailbox would only add to a lone request's p99.
            if self.mailbox and self._free + cpus < self.cpus:
                self.mailbox.post(finish)
            else:
                loop.call_soon_threadsafe(finish)
        except RuntimeError:  # the loop has closed, as a test client's does after each request
            self._release(work, cpus)
            with suppress(RuntimeError):
                work.finish()

    def _finish(self, claimant: Claimant, work: Work, cpus: int, seconds: float) -> None:
        self._release(work, cpus)
        claimant.usage += cpus * seconds
        self._giving_way.discard(work.give_way)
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

    def has_only_spare_work(self) -> bool:
        return False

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
