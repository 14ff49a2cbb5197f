"""Runs a microsecond model on the event loop, since handing a run to a thread costs more than the run."""

import asyncio
from collections.abc import Callable
from time import perf_counter

from modelpool.runtime.batching.queue import JobQueue
from modelpool.runtime.core.job import Job

MOST_INLINE_COST, _MOST_COST_OF_MORE = 250e-6, 100e-6
_LONGEST_RUN, _LONGEST_TURN = 1e-3, 2e-3
_MOST_GROWTH = 64


def largest_inline(sample_bytes: int, cost: float, cost_of_more: float) -> float:
    """The most bytes of input for one run on the loop, or -1, for a model whose inputs' size bounds its cost.

    `cost_of_more` is what each further sample's worth of input adds.
    """
    if cost >= MOST_INLINE_COST or cost_of_more >= _MOST_COST_OF_MORE:
        return -1
    return sample_bytes * min(1 + (_LONGEST_RUN - cost) / cost_of_more, _MOST_GROWTH)


class InlineQueue(JobQueue):
    """Holds jobs until the end of the loop's turn, by when every request that arrived in that turn has joined."""

    def __init__(self, max_rows: int, max_bytes: float) -> None:
        super().__init__()
        self.max_bytes = max_bytes
        self._max_rows = max_rows
        self._turn_is_due = False
        self._expects_company = False
        """Whether the last turn brought several jobs. If not, a job need not wait for others."""

    def submit(self, job: Job, run: Callable[[list[Job]], None]) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            asyncio.get_running_loop().call_soon(self._take_turn, run)
            if not self._expects_company:
                run([job])
                return
        self.add(job)

    def _take_turn(self, run: Callable[[list[Job]], None]) -> None:
        turn_ends = perf_counter() + _LONGEST_TURN
        self._expects_company = len(self.jobs) > self._expects_company
        while self.jobs:
            if perf_counter() > turn_ends:
                asyncio.get_running_loop().call_soon(self._take_turn, run)
                return
            run(self.take(self._max_rows, self._max_rows, self.max_bytes))
        self._turn_is_due = False
