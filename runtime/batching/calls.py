"""A pool for a user's functions. Waiting calls go to a worker in one message, and each is answered as it ends."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter

import numpy as np

from modelpool.runtime.batching.batch import Batch
from modelpool.runtime.batching.collator import NotMergeableError, count_rows
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Work
from modelpool.runtime.core.errors import EngineError, HandlerFailedError, ModelpoolError
from modelpool.runtime.core.job import EndedCall, Job
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.core.values import converted, size_of
from modelpool.runtime.engines.python.protocol import METHOD
from modelpool.runtime.workers.remote import SentCalls

_MOST_BYTES_IN_A_MESSAGE = 2**20
GRACE = 1  # after its deadline, since replacing a worker takes longer than that, and loses the handler's variables
_MOST_BYTES_FROM_THE_LOOP = 32 * 1024  # which the worker's socket takes without a wait
_LONGEST_WAIT_ON_THE_LOOP = 0.02
_BRIEF_CALL = 500e-6
_MOST_ROWS_MERGED = 16  # so that the server reads one half of a turn's requests while the worker runs the other


class CallPool(Pool):
    def merge_limit(self, method: MethodSpec) -> int:
        """The worker gives each call its own rows, so every input must have rows."""
        has_rows = all(
            spec.kind == "tensor" and (spec.shape is None or spec.shape[:1] == (-1,)) for spec in method.inputs
        )
        return min(self.max_batch, _MOST_ROWS_MERGED) if has_rows and self._usual_run < _BRIEF_CALL else 0

    def _enqueue(self, job: Job) -> bool:
        job.inputs = converted(job.inputs)
        if job.parts and count_rows(job.inputs) != sum(job.parts):
            raise NotMergeableError
        job.key, job.rows, job.size = True, job.requests, size_of(job.inputs)  # any calls can share a message
        (self._spare if job.spare else self._queue).add(job)
        self._wake()
        return True

    def _wake(self) -> None:
        self._scheduler.wake(self)

    def start(self) -> Work:
        queue = self._queue if self._queue.jobs else self._spare
        jobs = queue.take(self._share(), self.max_batch, _MOST_BYTES_IN_A_MESSAGE)
        batch = _Calls(jobs, self.batcher, self.program, self._idle.pop() if self._idle else None)
        self._batches.add(batch)
        on_slow = partial(asyncio.get_running_loop().call_soon_threadsafe, self._hand_out, batch)
        await_elsewhere = batch.await_worker if batch.send_at_once() else None
        run, finish = partial(batch.run_calls, on_slow), partial(self._end_calls, batch)
        return Work(run, finish, None, await_elsewhere, batch.is_waiting)

    def _end_calls(self, batch: "_Calls") -> None:
        self._take_back(batch)
        if ended := batch.ended:
            self.last_run = ended[-1][2]
            self._usual_run += ((self.last_run - ended[0][0]) / len(ended) - self._usual_run) / 8
        self._hand_out(batch)

    def _hand_out(self, batch: "_Calls") -> None:
        """Answers the calls that have ended, and gives back those that this worker won't begin."""
        most_run, all_ended, start, own = batch.most_run, batch.ended[:], 0, []
        for job in batch.jobs:
            own.append((job, all_ended[start : start + job.requests], min(most_run - start, job.requests)))
            start += job.requests
        for job, _, begun in reversed(own):
            if begun <= 0 and batch.discard(job):
                (self._spare if job.spare else self._queue).put_back(job)
        self._scheduler.wake(self)  # first, so that the worker is busy while we write replies
        for job, ended, begun in own:
            if len(ended) >= begun and batch.discard(job):
                self._finish(job, ended)
            elif job.parts and job not in batch.cancelled:
                job.finish_parts(ended, begun)

    def _finish(self, job: Job, ended: list[EndedCall]) -> None:
        if job.method == METHOD and not job.spare:  # and not just one step of a request
            self.stats.count_calls(job.queued_at, ended, job.parts or [count_rows(job.inputs) or 1])
        if job.parts:
            job.finish_parts(ended, len(ended))
        else:
            job.note_times(ended[0])
            job.finish(ended[0][1])


class _Calls(Batch):
    """Its thread only adds to `ended` and lowers `most_run`. Both count requests."""

    ended: list[EndedCall]
    most_run: int
    _sent: SentCalls | None = None

    def discard(self, job: Job) -> bool:
        """A call that has begun runs on, since stopping it would lose the handler's variables."""
        is_wanted = job not in self.cancelled and job in self.jobs
        self.cancelled.update([job] * is_wanted)
        return is_wanted

    def send_at_once(self) -> bool:
        """From the event loop, if that can't block. A thread would wait for Python's lock at every step."""
        if self.predictor and sum(map(_known_size, self.jobs)) <= _MOST_BYTES_FROM_THE_LOOP:
            with suppress(ModelpoolError):  # no worker is free
                self._sent = self._send(lambda: True)
        return self._sent is not None

    def await_worker(self, then: Callable[[bool], None]) -> None:
        assert self._sent is not None
        loop, worker = asyncio.get_running_loop(), self._sent.worker

        def resume(has_answered: bool) -> None:
            loop.remove_reader(socket)
            timer.cancel()
            then(has_answered and worker.journal.is_short())

        loop.add_reader(socket := worker.channel.connection.fileno(), resume, True)
        timer = loop.call_later(_LONGEST_WAIT_ON_THE_LOOP, resume, False)

    def run_calls(self, on_slow: Callable[[], object]) -> None:
        def is_overdue() -> bool:
            self.most_run = min(self.most_run, len(self.ended) + 1)
            on_slow()
            deadlines = [job.deadline for job in self.jobs for _ in range(job.requests)]
            return any(perf_counter() > deadline + GRACE for deadline in deadlines[len(self.ended) : self.most_run])

        self.ended, self.most_run = [], sum(job.requests for job in self.jobs)
        try:
            sent = self._sent or self._send(lambda: len(self.cancelled) == len(self.jobs))
            sent.collect(self.ended, is_overdue)
        except Exception as error:  # noqa: BLE001 - it belongs to the call that was running
            is_ours = isinstance(error, ModelpoolError) and not isinstance(error, EngineError)
            failure = error if is_ours else HandlerFailedError(f"in a handler, {error}")
            self.ended.append((perf_counter(), failure, perf_counter(), {}))
        self.most_run = len(self.ended)

    def _send(self, give_up: Callable[[], bool]) -> SentCalls:
        self.predictor = self.predictor or self._program.predictor()
        return self.predictor.send_calls(
            [(job.method, job.inputs, job.outputs, job.parts) for job in self.jobs], give_up
        )


def _known_size(job: Job) -> float:
    """Only that of arrays is measured well."""
    return job.size if all(type(value) is np.ndarray for value in job.inputs.values()) else math.inf
