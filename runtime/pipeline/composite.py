"""A Servable whose default method is made of steps."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, Servable
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import converted, only_asked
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
        self._in_hand: dict[Job, Part] = {}
        self._requests = 0

    @property
    def depth(self) -> int:
        """The requests that wait, and not the rows that they put in a queue."""
        return max(0, self._requests - 1)

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def merge_limit(self, method: MethodSpec) -> int:
        return 0 if method is self.info.default else self._parts[0].merge_limit(method)

    def submit(self, job: Job) -> bool:
        if job.method != self.info.default.name:
            return self._parts[0].submit(job)
        if not job.admitted:
            self._limits.check_queue(self._requests + job.requests - 2)
        part = Part(job, converted(job.inputs), partial(self._end, job))
        job.queued_at, self._in_hand[job] = perf_counter(), part
        self._requests += job.requests
        try:
            self._steps.submit(part)
        except BaseException:
            self._let_go(job)
            raise
        return job in self._in_hand

    def cancel(self, job: Job) -> None:
        if job.method != self.info.default.name:
            self._parts[0].cancel(job)
        elif part := self._let_go(job):
            self._steps.cancel(part)

    def close(self) -> None:
        del self._steps  # first, so that a tokeniser's memory goes back to the system with the model's
        for part in self._parts:
            part.close()

    def _let_go(self, job: Job) -> Part | None:
        if part := self._in_hand.pop(job, None):
            self._requests -= job.requests
        return part

    def _end(self, job: Job, part: Part, outcome: Outcome) -> None:
        self._let_go(job)
        part.report_to(job)
        if not isinstance(outcome, Exception):
            try:
                outcome = only_asked(self._answer(outcome), () if job.stream else job.outputs)
            except InvalidInputError as error:
                outcome = error
        job.finish(outcome)
