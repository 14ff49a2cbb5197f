"""The queue and the clones of one model version."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.batch import Batch
from modelpool.runtime.batching.batcher import Batcher
from modelpool.runtime.batching.collator import Collator, NotMergeableError
from modelpool.runtime.batching.inline import InlineQueue, largest_inline
from modelpool.runtime.batching.linger import Linger
from modelpool.runtime.batching.probe import LONGEST_BATCH
from modelpool.runtime.batching.queue import JobQueue
from modelpool.runtime.batching.scheduler import Scheduler, Work
from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError, OverloadedError, TooLargeError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, Servable, run_job
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.core.specs import UNSEEN, MethodSpec, Values
from modelpool.runtime.core.stats import RunStats
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.program import Program
from modelpool.runtime.library.samples import guesses

_SLACK = 2
_MOST_COST_TO_MERGE = 0.002
_LONGEST_WIDE_RUN = 0.5  # on one thread; other models wait while it has the CPUs


class Pool(Servable):
    """Runs jobs on clones of a Program, which it owns. `warm_up` makes one, on any thread."""

    def __init__(
        self,
        program: Program,
        info: ModelInfo,
        settings: ModelSettings,
        scheduler: Scheduler,
        cost: float | None,
        batcher: Batcher,
    ) -> None:
        """`cost` is the seconds for one run on the example in `info`."""
        self.program, self.info, self.cost, self.batcher = program, info, cost, batcher
        self.limits, self.max_batch = Limits(settings.timeout, settings.max_queue), settings.max_batch
        self.stats, self.last_run = RunStats(), 0.0
        self.clones = settings.clones or (1 if settings.device == "cuda" else scheduler.cpus // program.threads)
        self.clones = 1 if program.has_one_worker else self.clones
        self.padded = batcher
        """For jobs that may be padded."""
        self.tuning: str | None = None
        self.live_error: float | None = None
        """For a model at lower precision, once a live request has been checked."""
        self.usage = 0.0
        self._scheduler = scheduler
        self._idle = [program.predictor() for _ in range(self.clones)]
        self._queue, self._spare = JobQueue(), JobQueue()
        self._batches: set[Batch] = set()
        self._linger = Linger(
            min(self.clones, max(1, scheduler.cpus // program.threads)), program._batching is not None
        )
        self._linger_timer: asyncio.TimerHandle | None = None
        self._usual_run = cost or 0.0
        self._plans: dict[str, list[Operator]] = {}
        self._wide: Predictor | None = None
        self._wide_threads, self._wide_bytes, self._goes_wide = 0, 0.0, False
        self._batch_bytes, self._brief_batch_bytes, inline_bytes = math.inf, math.inf, -1.0
        if cost is not None:
            sample_bytes = sum(getattr(value, "nbytes", 0) for value in info.examples[info.bare.name].values())
            self._brief_batch_bytes = sample_bytes * LONGEST_BATCH / cost
            self._wide_bytes = sample_bytes * _LONGEST_WIDE_RUN / cost
            if settings.batching == "auto" and program._batching is None:
                self._batch_bytes = self._brief_batch_bytes
            if program.bounded_cost:
                inline_bytes = largest_inline(sample_bytes, cost, batcher.cost_of_more or cost)
        self._inline = InlineQueue(self.max_batch, inline_bytes)
        self._inline_predictor = program.predictor() if inline_bytes >= 0 else None

    def widen(self, threads: int) -> None:
        """Lets a lone job use this many threads while their CPUs are idle. It blocks."""
        self._wide = self.program._wide_predictor(threads)
        self._wide_threads = threads if self._wide else 0

    def pad_with(self, batcher: Batcher) -> None:
        """Texts differ so much in cost that `max_batch` alone bounds neither a run's time nor its memory."""
        self.padded, self._batch_bytes = batcher, self._brief_batch_bytes

    @property
    def depth(self) -> int:
        return self._queue.requests + self._inline.requests

    def check_room(self, requests: int = 1) -> None:
        self.limits.check_queue(self._queue.requests + self._inline.requests + requests - 1)
        if self._queue.bytes >= self._scheduler.max_queue_bytes:
            raise OverloadedError(f"the model's queue is full: it holds {self._queue.bytes} bytes (--max-queue-bytes)")

    def submit(self, job: Job) -> bool:
        if not job.admitted:
            self.check_room(job.requests)
        job.queued_at = perf_counter()
        return self._enqueue(job)

    def _enqueue(self, job: Job) -> bool:
        measured, batcher = job.method == self.info.bare.name and not job.traced, self._batcher_of(job)
        batcher.collator.measure(job, measured and batcher.enabled)
        if job.parts and (job.key is None or job.rows != sum(job.parts)):
            raise NotMergeableError
        if not measured or job.size > self._inline.max_bytes:
            (self._spare if job.spare else self._queue).add(job)
            self._linger.on_arrival()
            self._scheduler.wake(self)
            for batch in list(self._batches) if self._queue.jobs and len(self._batches) >= self.clones else ():
                self._give_way(batch)
            return True
        self._inline.submit(job, self._run_inline)
        return False

    @property
    def runs_inline(self) -> bool:
        return self._inline_predictor is not None

    def merge_limit(self, method: MethodSpec) -> int:
        """Merging pays only where a run costs little beside its request."""
        is_bounded = self.program.bounded_cost or self.program._batching is not None
        is_cheap = is_bounded and self.cost is not None and self.cost < _MOST_COST_TO_MERGE
        can_join = method is self.info.bare and self.batcher.enabled
        return self.max_batch if is_cheap and can_join else 0

    def cancel(self, job: Job) -> None:
        for queue in (self._queue, self._spare, self._inline):
            queue.discard(job)
        for batch in self._batches:
            batch.discard(job)

    def rows_first(self, method: str, outputs: Values, rows: int) -> Values:
        default = method == self.info.bare.name
        collator = self.batcher.collator if default else Collator(self.info.methods[method])
        return collator.rows_first(outputs, rows)

    async def plan(self, method: MethodSpec) -> list[Operator]:
        """Costed by a traced run of the sample, which waits its turn like any other."""
        if method.name not in self._plans:
            sample = self.info.examples.get(method.name)
            if method is not self.info.bare:
                sample = await self._scheduler.compute(partial(next, guesses(method), None))
            job = AwaitedJob(method.name, sample or {}, method.output_names, perf_counter() + self.limits.timeout)
            job.traced = True
            if sample is not None:
                with suppress(InvalidInputError, TooLargeError):
                    await run_job(self, job)
            if job.profile is None:
                return await self._scheduler.compute(partial(self.program.uncosted_plan, method.name))
            self._plans[method.name] = job.profile.plan()
        return self._plans[method.name]

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """How it is run, and how it was loaded."""
        program = self.program
        pool = {
            "clones": self.clones,
            "threads": program.threads,
            "threads_when_idle": self._wide_threads or program.threads,
            "shared_weights": program.shares_weights,
            "isolated": program.isolated,
            "batching": self.batcher.enabled,
            "batching_reason": self.batcher.reason,
            "padding_reason": None if self.padded is self.batcher else self.padded.reason,
            "inline": self.runs_inline,
            "cost_ms": self.cost and self.cost * 1e3,
        }
        load = {name: getattr(program, name) for name in ("verification", "precision", "phases_ms")}
        return pool, load | {"tuning": self.tuning}

    def shrinker(self) -> Callable[[], None]:
        self._idle, spare = self._idle[:1], self._idle[1:]
        kept, self.last_run = list(self._idle), 0

        def release() -> None:
            for predictor in spare:
                predictor.close()
            self.program.release_scratch(kept)

        return release

    def close(self) -> None:
        self.program.close()

    def has_only_spare_work(self) -> bool:
        return not self._queue.jobs

    def cpus_wanted(self) -> int:
        self._goes_wide = False
        if not self._queue.jobs:
            return self.program.threads if self._spare.jobs and not self._batches else 0
        if len(self._batches) >= self.clones:
            return 0
        if wait := self._linger.wait(len(self._queue.jobs), self._share(), perf_counter()):
            self._wake_in(wait)
            return 0
        if self._wide and not self._batches and len(self._queue.jobs) == 1:
            (job,) = self._queue.jobs
            is_brief = job.size <= self._wide_bytes and not job.traced
            self._goes_wide = is_brief and self._scheduler.has_idle(self._wide_threads)
        return self._wide_threads if self._goes_wide else self.program.threads

    def start(self) -> Work:
        queue, likely_end = self._queue if self._queue.jobs else self._spare, perf_counter() + _SLACK * self._usual_run
        jobs = queue.take(self._share(), self.max_batch, self._batch_bytes, likely_end)
        batch = Batch(jobs, self._batcher_of(jobs[0]), self.program, self._clone_for(jobs[0]))
        self._batches.add(batch)
        give_way = partial(self._give_way, batch) if jobs[0].spare else None
        is_waiting = batch.is_waiting if self.program.may_wait else None
        return Work(batch.run, partial(self._end, batch), give_way, None, is_waiting)

    def _clone_for(self, job: Job) -> Predictor | None:
        return self._wide if self._goes_wide else self._idle.pop() if self._idle else None

    def _batcher_of(self, job: Job) -> Batcher:
        return self.padded if job.pads else self.batcher

    def _share(self) -> int:
        in_hand = len(self._queue.jobs) + sum(len(batch.jobs) for batch in self._batches)
        return min(self._linger.share(in_hand, perf_counter()), self.max_batch)

    def _wake_in(self, seconds: float) -> None:
        if self._linger_timer is not None:
            self._linger_timer.cancel()
        self._linger_timer = asyncio.get_running_loop().call_later(max(seconds, 1e-3), self._scheduler.wake, self)

    def _give_way(self, batch: Batch) -> None:
        """A worker process is left to finish, since replacing it would take longer."""
        for job in () if self.program.isolated else batch.jobs:
            if job.spare and batch.discard(job):
                job.finish(OverloadedError("it gave way to a request"))

    def _take_back(self, batch: Batch) -> None:
        self._batches.remove(batch)
        if batch.predictor is not None and batch.predictor is not self._wide:
            self._idle.append(batch.predictor)

    def _end(self, batch: Batch) -> None:
        self._take_back(batch)
        if not batch.jobs[0].traced:
            self._usual_run += (batch.ended_at - batch.started_at - self._usual_run) / 8
        if self.batcher.pays and not batch.jobs[0].traced:
            self._linger.after_run(len(batch.jobs), self._usual_run, perf_counter())
        self._answer(batch)

    def _run_inline(self, jobs: list[Job]) -> None:
        batch = Batch(jobs, self._batcher_of(jobs[0]), self.program, self._inline_predictor)
        batch.run()
        self._answer(batch)

    def _answer(self, batch: Batch) -> None:
        started, ended = batch.started_at, batch.ended_at
        self.last_run, answered = ended, []
        if batch.profile and (warm_ups := batch.jobs[0].warm_ups) is not None:
            warm_ups.append((started, ended - batch.profile.duration_us / 1e6))
        for job, outcome in zip(batch.jobs, batch.outcomes):  # noqa: B905 - equal lengths, and a hot path
            job.started_at, job.ended_at, job.profile = started, ended, batch.profile
            if job in batch.cancelled:
                continue
            if ended > job.deadline:
                outcome = DeadlineExceededError("the run ended after the deadline")
            elif type(outcome) is dict:
                answered.append(job)
                if (unseen := outcome.pop(UNSEEN, None)) is not None and unseen.any():
                    job.notes = {"unseen": dict(zip(self.info.methods[job.method].categorical, unseen.T, strict=True))}
            job.finish(outcome)
        # The requests of a merged job that has failed run again, and are counted then.
        if not job.spare and (ran := [job for job in batch.jobs if not job.parts or job in answered]):
            self.stats.count_run(ran, answered)
