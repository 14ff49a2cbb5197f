"""The queue and the clones of one model version."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

from modelpool.runtime.errors import DeadlineExceededError, InvalidInputError, OverloadedError, TooLargeError
from modelpool.runtime.pool.batcher import Outcome
from modelpool.runtime.pool.collator import Collator, count_rows
from modelpool.runtime.pool.queue import Job, JobQueue
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.pool.stats import PoolStats
from modelpool.runtime.pool.warmup import WarmModel
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.samples import guesses
from modelpool.runtime.specs import MethodSpec, Values
from modelpool.runtime.tracing import Operator

_LONGEST_INLINE_TURN = 2e-3
_SLACK = 2


class Pool:
    """Runs jobs on a warm model. Only the event loop's thread calls it, so it needs no locks."""

    def __init__(self, model: WarmModel, scheduler: Scheduler) -> None:
        self.model = model
        self.program = model.program
        self.stats = PoolStats()
        self.usage = 0.0
        self.last_run: float | None = None
        """When a run last ended, unless there has been none since the last shrink."""
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._default_method = model.program.method().name
        self._queue = JobQueue()
        self._running: dict[Job, _Batch] = {}
        self._busy_clones = 0
        self._usual_run = model.cost or 0.0
        self._plans: dict[str, list[Operator]] = {}
        self._inline_queue = JobQueue()
        self._inline_turn_due = False
        self._expects_company = False
        """Whether the last turn of the loop brought several requests. If not, a request need not wait for others."""
        self._inline_predictor = model.program.predictor() if model.inline_bytes >= 0 else None

    @property
    def depth(self) -> int:
        return len(self._queue.jobs) + len(self._inline_queue.jobs)

    def check_room(self) -> None:
        if len(self._queue.jobs) + len(self._inline_queue.jobs) >= self.model.options.max_queue:
            raise OverloadedError(f"the model's queue is full: max_queue is {self.model.options.max_queue} requests")
        if self._queue.bytes >= self._scheduler.max_queue_bytes:
            raise OverloadedError(f"the model's queue is full: it holds {self._queue.bytes} bytes (--max-queue-bytes)")

    def submit(self, job: Job) -> bool:
        """Queue a job, whose `answer` is then set. Returns False if it may take long enough to be worth cancelling."""
        self.check_room()
        default = job.method == self._default_method and not job.traced  # the only kind that was measured
        self.model.batcher.collator.measure(job, default and self.model.batcher.enabled)
        job.answer = self._loop.create_future()
        job.queued_at = perf_counter()
        if default and job.size <= self.model.inline_bytes:
            self._submit_inline(job)
            return True
        self._enqueue(job)
        return False

    def rows_first(self, job: Job, outputs: Values) -> Values:
        default = job.method == self._default_method
        collator = self.model.batcher.collator if default else Collator(self.program.method(job.method))
        return collator.rows_first(outputs, count_rows(job.inputs))

    async def plan(self, method: MethodSpec) -> list[Operator]:
        """Costed by a traced run of the sample, which waits its turn like any other."""
        if method.name not in self._plans:
            default = method.name == self._default_method
            sample = self.model.sample if default else await asyncio.to_thread(next, guesses(method), None)
            job = Job(method.name, sample or {}, method.output_names, perf_counter() + self.model.options.timeout, True)
            if sample is not None:
                self.submit(job)
                with suppress(InvalidInputError, TooLargeError):
                    await job.answer
            if job.profile is None:
                return await asyncio.to_thread(self.program.uncosted_plan, method.name)
            self._plans[method.name] = job.profile.plan()
        return self._plans[method.name]

    def shrinker(self) -> Callable[[], None]:
        """Gives up all idle clones but one, and returns the blocking rest of a shrink, for another thread to call."""
        kept, spare = self.model.predictors[:1], self.model.predictors[1:]
        del self.model.predictors[1:]
        self.last_run = None

        def release() -> None:
            for predictor in spare:
                predictor.close()
            self.program.release_scratch(kept)

        return release

    def _submit_inline(self, job: Job) -> None:
        if self._inline_turn_due:
            self._inline_queue.add(job)
            return
        # By then, every request that arrived in this turn of the loop has joined.
        self._inline_turn_due = True
        self._loop.call_soon(self._run_inline)
        if self._expects_company:
            self._inline_queue.add(job)
        else:
            self._run_here([job])

    def _run_here(self, jobs: list[Job]) -> None:
        batch = _Batch(self, jobs, self._inline_predictor)
        batch.run()
        batch.answer()

    def _enqueue(self, job: Job) -> None:
        timer = self._loop.call_later(job.deadline - perf_counter(), _expire, job)

        def withdraw(_: object) -> None:
            timer.cancel()
            self._queue.discard(job)
            if batch := self._running.get(job):
                batch.stop_if_abandoned()

        job.answer.add_done_callback(withdraw)
        self._queue.add(job)
        self._scheduler.wake(self)

    def _run_inline(self) -> None:
        queue, rows = self._inline_queue, self.model.options.max_batch
        turn_ends = perf_counter() + _LONGEST_INLINE_TURN
        self._expects_company = len(queue.jobs) > self._expects_company
        while queue.jobs:
            if perf_counter() > turn_ends:
                self._loop.call_soon(self._run_inline)
                return
            self._run_here(queue.take(rows, rows, self.model.inline_bytes))
        self._inline_turn_due = False

    def cpus_wanted(self) -> int:
        return self.program.threads if self._queue.jobs and self._busy_clones < self.model.clones else 0

    def start(self) -> "_Batch":
        model = self.model
        # An even share of the work in hand, or one clone would take it all while the others ran single requests.
        parallel = min(model.clones, max(1, self._scheduler.cpus // self.program.threads))
        share = math.ceil((len(self._queue.jobs) + len(self._running)) / parallel)
        likely_end = perf_counter() + _SLACK * self._usual_run
        jobs = self._queue.take(share, model.options.max_batch, model.batch_bytes, likely_end)
        batch = _Batch(self, jobs, model.predictors.pop() if model.predictors else None)
        self._busy_clones += 1
        self._running.update(dict.fromkeys(jobs, batch))
        return batch

    def _finish(self, batch: "_Batch") -> None:
        self._busy_clones -= 1
        self._usual_run += (batch.ended_at - batch.started_at - self._usual_run) / 8
        if batch.predictor is not None:
            self.model.predictors.append(batch.predictor)
        for job in batch.jobs:
            del self._running[job]
        batch.answer()


class _Batch:
    """Jobs on their way through one predictor."""

    def __init__(self, pool: Pool, jobs: list[Job], predictor: Predictor | None) -> None:
        self.pool = pool
        self.jobs = jobs
        self.predictor = predictor
        self.outcomes: list[Outcome] = []
        self.started_at = self.ended_at = 0.0

    def run(self) -> None:
        self.started_at = perf_counter()
        try:
            self.predictor = self.predictor or self.pool.program.predictor()
            self.outcomes = self.pool.model.batcher.run(self.predictor, self.jobs)
        except Exception as error:  # noqa: BLE001 - handed to the callers
            self.outcomes = [error] * len(self.jobs)
        self.ended_at = perf_counter()

    def stop_if_abandoned(self) -> None:
        if self.predictor is not None and all(job.answer.done() for job in self.jobs):
            self.predictor.interrupt()

    def finish(self) -> None:
        self.pool._finish(self)

    def answer(self) -> None:
        stats, self.pool.last_run = self.pool.stats, self.ended_at
        stats.batch_size.observe(len(self.jobs))
        stats.largest_batch = max(stats.largest_batch, len(self.jobs))
        stats.run_seconds += (self.ended_at - self.started_at) * len(self.jobs)
        for job, outcome in zip(self.jobs, self.outcomes, strict=True):
            job.started_at, job.ended_at = self.started_at, self.ended_at
            stats.queue_seconds.observe(self.started_at - job.queued_at)
            if job.answer.done():
                continue
            if self.ended_at > job.deadline:
                _expire(job)
            elif isinstance(outcome, dict):
                stats.answered += 1
                stats.answered_rows += job.rows
                stats.answered_seconds += self.ended_at - job.queued_at
                job.answer.set_result(outcome)
            else:
                job.answer.set_exception(outcome)


def _expire(job: Job) -> None:
    if not job.answer.done():
        job.answer.set_exception(DeadlineExceededError())
