"""A pool for a user's functions. Waiting calls go to a worker in one message, and each is answered as it ends."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter

from modelpool.runtime.batching.batch import Batch
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Work
from modelpool.runtime.core.errors import EngineError, HandlerFailedError, ModelpoolError
from modelpool.runtime.core.job import Job
from modelpool.runtime.workers.journal import Entry

_MOST_BYTES_IN_A_MESSAGE = 2**20
_GRACE = 1  # after its deadline, since replacing a worker takes longer than that, and loses the handler's variables


class CallPool(Pool):
    def _enqueue(self, job: Job) -> bool:
        self.batcher.collator.measure(job, batchable=False)
        job.key, job.rows = True, 1  # any calls can share a message
        (self._spare if job.spare else self._queue).add(job)
        self._scheduler.wake(self)
        return True

    def start(self) -> Work:
        queue = self._queue if self._queue.jobs else self._spare
        jobs = queue.take(self._share(), self.max_batch, _MOST_BYTES_IN_A_MESSAGE)
        batch = _Calls(jobs, self.batcher, self.program, self._idle.pop() if self._idle else None)
        self._batches.add(batch)
        on_slow = partial(asyncio.get_running_loop().call_soon_threadsafe, self._hand_out, batch)
        return Work(partial(batch.send, on_slow), partial(self._end_calls, batch))

    def _end_calls(self, batch: "_Calls") -> None:
        self._take_back(batch)
        self._hand_out(batch)

    def _hand_out(self, batch: "_Calls") -> None:
        """Answers the calls that have ended, and puts back in the queue those that this worker won't begin."""
        for job in reversed(batch.jobs[batch.most_run :]):
            if batch.discard(job):
                (self._spare if job.spare else self._queue).put_back(job)
        for job, (started, outcome, ended) in zip(batch.jobs, batch.entries[:], strict=False):
            if batch.discard(job):
                self.last_run = job.ended_at = ended
                job.started_at = started
                self.stats.count_run([job], [] if isinstance(outcome, Exception) else [job])
                job.finish(outcome)
        self._scheduler.wake(self)


class _Calls(Batch):
    """Its thread only adds to `entries` and lowers `most_run`."""

    entries: list[Entry]
    most_run: int

    def discard(self, job: Job) -> bool:
        """A call that has begun runs on, since stopping it would lose the handler's variables."""
        is_wanted = job not in self.cancelled and job in self.jobs
        self.cancelled.update([job] * is_wanted)
        return is_wanted

    def send(self, on_slow: Callable[[], object]) -> None:
        def is_overdue() -> bool:
            self.most_run = min(self.most_run, len(self.entries) + 1)
            on_slow()
            running = self.jobs[len(self.entries) : self.most_run]
            return any(perf_counter() > job.deadline + _GRACE for job in running)

        self.entries, self.most_run = [], len(self.jobs)
        try:
            self.predictor = self.predictor or self._program.predictor()
            calls = [(job.method, job.inputs) for job in self.jobs]
            self.predictor.run_each(calls, self.entries, lambda: len(self.cancelled) == len(self.jobs), is_overdue)
        except Exception as error:  # noqa: BLE001 - it belongs to the call that was running
            is_ours = isinstance(error, ModelpoolError) and not isinstance(error, EngineError)
            failure = error if is_ours else HandlerFailedError(f"in a handler, {error}")
            self.entries.append((perf_counter(), failure, perf_counter()))
        self.most_run = len(self.entries)
