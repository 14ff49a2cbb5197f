"""What a Servable has done. Plain numbers, since they are updated for every request."""

from bisect import bisect_left
from collections.abc import Sequence

from modelpool.runtime.core.job import EndedCall, Job

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    @property
    def count(self) -> int:
        return sum(self.counts)


class RunStats:
    def __init__(self) -> None:
        self.batch_size = Histogram(COUNTS)
        self.queue_seconds = Histogram(SECONDS)
        self.first_result_seconds, self.result_gap_seconds = Histogram(SECONDS), Histogram(SECONDS)
        self.largest_batch = 0
        self.answered = 0
        self.answered_rows = 0
        self.answered_seconds = 0.0
        self.run_seconds = 0.0
        """Summed over requests, so a batch counts once for each of its members."""

    def count_run(self, jobs: list[Job], answered: list[Job]) -> None:
        started, ended, count = jobs[0].started_at, jobs[0].ended_at, 0
        for job in jobs:
            count += job.requests
            self.queue_seconds.observe(started - job.queued_at, job.requests)
        self.batch_size.observe(count)
        self.largest_batch = max(self.largest_batch, count)
        self.run_seconds += (ended - started) * count
        for job in answered:
            self.answered += job.requests
            self.answered_rows += job.rows
            self.answered_seconds += (ended - job.queued_at) * job.requests

    def count_step(self, streams: int) -> None:
        self.batch_size.observe(streams)
        self.largest_batch = max(self.largest_batch, streams)

    def count_answer(self, job: Job) -> None:
        """For a stream that has ended."""
        self.answered += 1
        self.answered_rows += 1
        self.answered_seconds += job.ended_at - job.queued_at
        self.run_seconds += job.ended_at - job.started_at

    def count_calls(self, queued_at: float, calls: Sequence[EndedCall], rows: Sequence[int]) -> None:
        """For a handler, which runs one request at a time."""
        self.batch_size.observe(1, len(calls))
        self.largest_batch = max(self.largest_batch, 1)
        self.queue_seconds.observe(calls[0][0] - queued_at, len(calls))
        self.run_seconds += calls[-1][2] - calls[0][0]
        answered = [count for count, call in zip(rows, calls, strict=False) if type(call[1]) is dict]
        self.answered += len(answered)
        self.answered_rows += sum(answered)
        self.answered_seconds += (calls[-1][2] - queued_at) * len(answered)
