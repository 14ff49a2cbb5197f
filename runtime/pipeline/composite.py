"""A Servable whose default method is made of steps."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from modelpool.runtime.core.errors import InvalidInputError, unknown
from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, Servable
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import converted
from modelpool.runtime.pipeline.run import JobRunner


class Composite(Servable):
    def __init__(
        self,
        info: ModelInfo,
        limits: Limits,
        steps: JobRunner,
        parts: Sequence[Servable] = (),
        answer: Callable[[Values], Values] = dict,
    ) -> None:
        """It owns `parts`, of which the first runs any other method. `answer` picks the outputs from all values."""
        self.info, self._limits, self._steps, self._parts, self._answer = info, limits, steps, parts, answer
        self.in_hand: dict[Job, Part] = {}

    def submit(self, job: Job) -> bool:
        if job.method != self.info.default.name:
            return self._parts[0].submit(job)
        if not job.admitted:
            self._limits.check_queue(len(self.in_hand) - 1)  # requests, and not the rows that they put in a queue
        part = Part(job, converted(job.inputs), partial(self._end, job))
        job.queued_at, self.in_hand[job] = perf_counter(), part
        try:
            self._steps.submit(part)
        except BaseException:
            self.in_hand.pop(job, None)
            raise
        return job in self.in_hand

    def cancel(self, job: Job) -> None:
        if job.method != self.info.default.name:
            self._parts[0].cancel(job)
        elif part := self.in_hand.pop(job, None):
            self._steps.cancel(part)

    def close(self) -> None:
        del self._steps  # first, so that a tokeniser's memory goes back to the system with the model's
        for part in self._parts:
            part.close()

    def _end(self, job: Job, part: Part, outcome: Outcome) -> None:
        del self.in_hand[job]
        part.report_to(job)
        if not isinstance(outcome, Exception):
            outcome = self._answer(outcome)
            if lost := [name for name in job.outputs if name not in outcome]:
                outcome = InvalidInputError(unknown("output", lost[0], outcome))
            elif job.outputs:
                outcome = {name: outcome[name] for name in job.outputs}
        job.finish(outcome)
