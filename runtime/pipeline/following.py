"""Follows one run that streams, and passes on what a task makes of it."""

from time import perf_counter

from modelpool.runtime.core.job import Job, Outcome, Part, Stream
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Profile
from modelpool.runtime.pipeline.fan_out import CONTEXT, RESULTS, RUNS
from modelpool.runtime.pipeline.run import JobRunner
from modelpool.runtime.tasks.task import GrowingAnswer


class Following:
    """A JobRunner in `FanOut`'s place. The results go into the row's context, which is a `GrowingAnswer`."""

    def __init__(self, pool: JobRunner) -> None:
        self.pool = pool
        self.parts: dict[Job, Part] = {}

    def submit(self, job: Job) -> None:
        follower = _Follower(self, job)
        self.parts[job] = part = Part(job, job.inputs[RUNS][0], lambda _, outcome: follower.end(outcome))
        job.queued_at, part.stream = perf_counter(), follower
        self.pool.submit(part)

    def cancel(self, job: Job) -> None:
        if part := self.parts.pop(job, None):
            self.pool.cancel(part)


class _Follower(Stream):
    """The engine can't pause one stream, so a slow reader gets what it has missed as one result."""

    def __init__(self, owner: Following, job: Job) -> None:
        self._owner, self._job, self._is_waiting = owner, job, False
        self._answer: GrowingAnswer = job.inputs[CONTEXT]
        self._times: list[float] = []

    def put(self, result: Values) -> None:
        self._times += [perf_counter()] * self._job.traced
        try:
            self._answer.add(result)
        except Exception as error:  # noqa: BLE001 - handed to the caller
            self.end(error)
            return
        if self._answer.is_whole:
            self.end({})
        elif self._job.stream and not self._is_waiting:
            self._is_waiting = True
            self._job.stream.when_ready(self._pass_on)

    def end(self, outcome: Outcome) -> None:
        job, parts = self._job, self._owner.parts
        if not isinstance(outcome, Exception):
            try:
                self._answer.end()
                self._pass_on()
            except Exception as error:  # noqa: BLE001 - handed to the caller
                outcome = error
        if part := parts.get(job):
            self._owner.cancel(job)
            job.started_at, job.ended_at = part.started_at, perf_counter()
            job.profile = Profile.of_results(job.started_at, self._times) if job.traced else None
            job.finish(outcome if isinstance(outcome, Exception) else {RESULTS: []})

    def _pass_on(self) -> None:
        self._is_waiting = False
        if self._job.stream and self._job in self._owner.parts and (news := self._answer.news()):
            self._job.stream.put(news)
