"""A pool for an engine that generates. Its streams share each step, and each step waits its turn for the CPUs."""

from functools import partial
from itertools import count, islice
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Work
from modelpool.runtime.core.errors import EngineError
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.core.values import size_of
from modelpool.runtime.engines.genai.protocol import JOINING, LEAVING, STEPPED, TOKEN_IDS


class GenerationPool(Pool):
    """Every job has a stream, which gets its tokens. At most `max_batch` run, and the others wait."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        (self._predictor,), self._numbers = self._idle, count()
        self._running: dict[Job, int] = {}
        self._leaving: list[int] = []
        self._is_stepping = False

    def _enqueue(self, job: Job) -> bool:
        job.size, job.rows = size_of(job.inputs), 1
        self._queue.add(job)
        self._scheduler.wake(self)
        return True

    def cancel(self, job: Job) -> None:
        self._queue.discard(job)
        if job in self._running:
            self._leaving.append(self._running.pop(job))
            self._scheduler.wake(self)

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return await self._scheduler.compute(self.program.uncosted_plan)

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        pool, load = super().describe()
        return pool | {"batching": True}, load

    def has_only_spare_work(self) -> bool:
        return False

    def cpus_wanted(self) -> int:
        has_work = self._running or self._leaving or self._queue.jobs
        return self.program.threads if has_work and not self._is_stepping else 0

    def start(self) -> Work:
        joining, outcomes = {}, list[Any]()
        for job in [*islice(self._queue.jobs, self.max_batch - len(self._running))]:
            self._queue.discard(job)
            job.started_at, self._running[job] = perf_counter(), next(self._numbers)
            self.stats.queue_seconds.observe(job.started_at - job.queued_at)
            joining[self._running[job]] = job.inputs
        inputs, self._leaving, self._is_stepping = {JOINING: joining, LEAVING: self._leaving}, [], True
        return Work(partial(self._step, inputs, outcomes), partial(self._hand_out, outcomes))

    def _step(self, inputs: Values, outcomes: list[Any]) -> None:
        try:
            outcomes.append(self._predictor.run_validated(self.info.bare.name, inputs, [STEPPED])[STEPPED])
        except Exception as error:  # noqa: BLE001 - handed to the callers
            outcomes.append(error)

    def _hand_out(self, outcomes: list[Any]) -> None:
        (stepped,), self.last_run = outcomes, perf_counter()
        try:
            self._deliver(stepped)
        finally:
            self._is_stepping = False

    def _deliver(self, stepped: dict[int, Any] | Exception) -> None:
        if running := [*self._running.items()]:
            self.stats.count_step(len(running))
        for job, number in running:
            outcome = stepped if isinstance(stepped, Exception) else stepped.get(number)
            if outcome is None:
                outcome = EngineError("the stream was lost when the engine's worker process ended")
            if isinstance(outcome, Exception):
                self._finish(job, outcome)
                continue
            ids, has_ended = outcome
            if ids and job.stream and job in self._running:
                job.stream.put({TOKEN_IDS: ids})
            if has_ended:
                self._finish(job, {})

    def _finish(self, job: Job, outcome: Outcome) -> None:
        if self._running.pop(job, None) is not None:
            job.ended_at = self.last_run
            if not isinstance(outcome, Exception):
                self.stats.count_answer(job)
            job.finish(outcome)
