"""What a Servable has done. Plain numbers, since they are updated for every request."""

from bisect import bisect_left
from collections.abc import Sequence

from modelpool.runtime.core.job import Job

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
        self.largest_batch = 0
        self.answered = 0
        self.answered_rows = 0
        self.answered_seconds = 0.0
        self.run_seconds = 0.0
        """Summed over requests, so a batch counts once for each of its members."""

    def count_run(self, jobs: list[Job], answered: list[Job]) -> None:
        """A job with `parts` counts once for each."""
        started, ended, count = jobs[0].started_at, jobs[0].ended_at, 0
        for job in jobs:
            count += (requests := len(job.parts) or 1)
            self.queue_seconds.observe(started - job.queued_at, requests)
        self.batch_size.observe(count)
        self.largest_batch = max(self.largest_batch, count)
        self.run_seconds += (ended - started) * count
        for job in answered:
            self.answered += (requests := len(job.parts) or 1)
            self.answered_rows += job.rows
            self.answered_seconds += (ended - job.queued_at) * requests
