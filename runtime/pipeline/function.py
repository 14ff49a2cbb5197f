"""A step that is our own code."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.specs import Values


class Function:
    """A JobRunner that calls a function: on the event loop if that is quick, and otherwise within the CPU budget."""

    def __init__(
        self,
        function: Callable[[Values, Mapping[str, Any]], Values],
        scheduler: Scheduler,
        is_quick: Callable[[Values], bool] = lambda _: True,
    ) -> None:
        self._function, self._scheduler, self._is_quick = function, scheduler, is_quick
        self._pending: dict[Job, asyncio.Future[Any]] = {}

    def submit(self, job: Job) -> None:
        job.queued_at = perf_counter()
        if self._is_quick(job.inputs):
            _finish(job, *self._call(job))
        else:
            self._pending[job] = future = self._scheduler.compute(partial(self._call, job))
            future.add_done_callback(partial(self._resume, job))

    def cancel(self, job: Job) -> None:
        if future := self._pending.pop(job, None):
            future.cancel()

    def _call(self, job: Job) -> tuple[float, Outcome, float]:
        started = perf_counter()
        try:
            return started, self._function(job.inputs, job.options), perf_counter()
        except Exception as error:  # noqa: BLE001 - handed to the caller
            return started, error, perf_counter()

    def _resume(self, job: Job, future: asyncio.Future[Any]) -> None:
        if self._pending.pop(job, None):
            _finish(job, *future.result())


def _finish(job: Job, started: float, outcome: Outcome, ended: float) -> None:
    job.started_at, job.ended_at = started, ended
    job.finish(outcome)
