"""Takes all the runs of one row through a pool, a few at a time, so that a long text starves no other."""

from functools import partial
from time import perf_counter

from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Profile, Span
from modelpool.runtime.core.values import size_of
from modelpool.runtime.pipeline.run import JobRunner

RUNS, RESULTS, CONTEXT = "runs", "results", "the row's context"
_BYTES_FOR_A_CLONE = 8 * 1024  # a batch's worth of short texts


class _Row:
    def __init__(self, job: Job) -> None:
        self.job, self.runs = job, job.inputs[RUNS]
        self.results: list[Values] = [{}] * len(self.runs)
        self.in_hand: dict[Part, int] = {}
        self.begun, self.is_feeding = 0, False


class FanOut:
    """A JobRunner from a list of `RUNS` to a list of `RESULTS`. Only the first run is traced."""

    def __init__(self, pool: JobRunner, clones: int) -> None:
        self._pool, self._clones = pool, clones
        self._rows: dict[Job, _Row] = {}

    def submit(self, job: Job) -> None:
        job.queued_at = job.started_at = perf_counter()
        self._rows[job] = row = _Row(job)
        self._feed(row)

    def cancel(self, job: Job) -> None:
        if row := self._rows.pop(job, None):
            while row.in_hand:
                self._pool.cancel(row.in_hand.popitem()[0])

    def _feed(self, row: _Row) -> None:
        if row.is_feeding:  # a run that ends at once comes back here
            return
        job, row.is_feeding = row.job, True
        while job in self._rows and row.begun < len(row.runs) and self._has_room(row):
            part = Part(job, row.runs[row.begun], partial(self._take, row))
            part.pads, part.traced = job.pads, job.traced and not row.begun
            row.in_hand[part], row.begun = row.begun, row.begun + 1
            self._pool.submit(part)
        row.is_feeding = False
        if not row.in_hand and job in self._rows:
            del self._rows[job]
            if len(row.runs) != 1:
                first_ended, job.ended_at = job.ended_at, perf_counter()
                if job.profile:
                    remark = f"The operators are those of the first of the row's {len(row.runs)} runs."
                    rest = Span("other runs", Profile([], (job.ended_at - first_ended) * 1e6, remarks=[remark]), (0,))
                    job.profile = Profile.of_steps([Span("", job.profile), rest])
            job.finish({RESULTS: row.results})

    def _has_room(self, row: _Row) -> bool:
        if any(part.traced for part in row.in_hand):
            return False
        count = len(row.in_hand)
        return count < self._clones or count * size_of(row.runs[row.begun]) < self._clones * _BYTES_FOR_A_CLONE

    def _take(self, row: _Row, part: Part, outcome: Outcome) -> None:
        if (index := row.in_hand.pop(part, None)) is None:  # withdrawn while its own batch was being answered
            return
        if isinstance(outcome, Exception):
            self.cancel(row.job)
            row.job.finish(outcome)
            return
        if not index:
            part.report_to(row.job)
        row.results[index] = outcome
        self._feed(row)
