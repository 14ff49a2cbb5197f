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

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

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
        started, ended, count = jobs[0].started_at, jobs[0].ended_at, len(jobs)
        self.batch_size.observe(count)
        self.largest_batch = max(self.largest_batch, count)
        self.run_seconds += (ended - started) * count
        for job in jobs:
            self.queue_seconds.observe(started - job.queued_at)
        self.answered += len(answered)
        for job in answered:
            self.answered_rows += job.rows
            self.answered_seconds += ended - job.queued_at

    def count_at_once(self, count: int, rows: int, seconds: float) -> None:
        """For a batch whose requests waited in no queue, and were all answered."""
        self.batch_size.observe(count)
        self.largest_batch = max(self.largest_batch, count)
        self.queue_seconds.counts[0] += count
        self.run_seconds += seconds * count
        self.answered += count
        self.answered_rows += rows
        self.answered_seconds += seconds * count
