"""Waiting requests, and which of them run together. No threads and no clock of its own."""

from modelpool.runtime.core.job import Job


class JobQueue:
    """First in, first out, except that a batch takes later jobs that can be stacked with its first."""

    def __init__(self) -> None:
        self.jobs: dict[Job, None] = {}  # an ordered set
        self.bytes = self.requests = 0

    def add(self, job: Job) -> None:
        self.jobs[job] = None
        self.bytes += job.size
        self.requests += job.requests

    def put_back(self, job: Job) -> None:
        self.jobs = {job: None} | self.jobs
        self.bytes += job.size
        self.requests += job.requests

    def discard(self, job: Job) -> None:
        if job in self.jobs:
            del self.jobs[job]
            self.bytes -= job.size
            self.requests -= job.requests

    def take(self, max_jobs: int, max_rows: int, max_bytes: float, likely_end: float = 0) -> list[Job]:
        """The oldest job, however large, with as many others as fit.

        Jobs that are due before `likely_end` go last. Under overload every run would otherwise begin too late.
        """
        waiting = iter(self.jobs)
        for first in waiting:
            if first.deadline > likely_end:
                break
        batch, rows, size = [first], first.rows, first.size
        if first.key is not None:
            for job in waiting:
                if len(batch) >= max_jobs or rows >= max_rows:
                    break
                if job.key == first.key and rows + job.rows <= max_rows and size + job.size <= max_bytes:
                    batch.append(job)
                    rows += job.rows
                    size += job.size
        for job in batch:
            del self.jobs[job]
            self.requests -= job.requests
        self.bytes -= size
        return batch
