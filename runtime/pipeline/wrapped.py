"""A model with one more method, which is made of steps around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from modelpool.runtime.errors import OverloadedError
from modelpool.runtime.job import Job, Outcome
from modelpool.runtime.pipeline.flight import Part, Taker
from modelpool.runtime.pool.collator import Collator, count_rows, size_of
from modelpool.runtime.servable import Servable
from modelpool.runtime.specs import MethodSpec, Values
from modelpool.runtime.tracing import Operator
from modelpool.runtime.values import converted


@dataclass(frozen=True)
class Addition:
    method: MethodSpec
    taker: Taker
    example: Values | None
    leads: bool
    """Whether it is the default method."""
    described: Mapping[str, Any] = field(default_factory=dict)


class Wrapped(Servable):
    """It owns `core`, whose own methods stay as they are."""

    def __init__(self, core: Servable, added: Addition) -> None:
        self._core, self._added = core, added
        last_run = core.last_run
        super().__init__()
        self.engine, self.trial, self.stats, self.max_batch = core.engine, core.trial, core.stats, core.max_batch
        self.methods = {**core.methods, added.method.name: added.method}
        self.task, self.task_method, self.refusal = core.task, core.task_method, core.refusal
        self.properties, self.warning = core.properties, core.warning
        self.set_limits(core.timeout, core.max_queue)
        self.last_run = last_run
        self._in_hand: dict[Job, Part] = {}

    @property
    def last_run(self) -> float | None:
        return self._core.last_run

    @last_run.setter
    def last_run(self, time: float | None) -> None:
        self._core.last_run = time

    def set_limits(self, timeout: float, max_queue: int) -> None:
        super().set_limits(timeout, max_queue)
        self._core.set_limits(timeout, max_queue)

    def method(self, name: str | None = None) -> MethodSpec:
        if name is None:
            return self._added.method if self._added.leads else self._core.method()
        return super().method(name)

    def example(self, method: MethodSpec) -> Values | None:
        return self._added.example if method is self._added.method else self._core.example(method)

    @property
    def depth(self) -> int:
        return max(self._core.depth, len(self._in_hand) - 1)

    def check_room(self) -> None:
        """Requests are counted, not the rows that they put in the model's queue."""
        if len(self._in_hand) > self.max_queue:
            raise OverloadedError(f"the model's queue is full: max_queue is {self.max_queue} requests")
        if not self._in_hand:
            self._core.check_room()

    def submit(self, job: Job) -> bool:
        if job.method != self._added.method.name:
            return self._core.submit(job)
        if not job.admitted:
            self.check_room()
        part = Part(job, converted(job.inputs), partial(self._end, job))
        job.queued_at, job.size, self._in_hand[job] = perf_counter(), size_of(part.inputs), part
        try:
            self._added.taker.submit(part)
        except BaseException:
            self._in_hand.pop(job, None)
            raise
        return job in self._in_hand

    def withdraw(self, job: Job) -> None:
        if part := self._in_hand.pop(job, None):
            self._added.taker.withdraw(part)
        else:
            self._core.withdraw(job)

    def rows_first(self, job: Job, outputs: Values) -> Values:
        if job.method != self._added.method.name:
            return self._core.rows_first(job, outputs)
        return Collator(self._added.method).rows_first(outputs, count_rows(job.inputs))

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return await self._core.plan(self._core.method() if method is self._added.method else method)

    def describe(self) -> dict[str, Any]:
        return self._core.describe() | dict(self._added.described)

    def memory(self) -> dict[str, int | None]:
        return self._core.memory()

    def shrinker(self) -> Callable[[], None]:
        return self._core.shrinker()

    def close(self) -> None:
        self._core.close()

    def _end(self, job: Job, part: Part, outcome: Outcome) -> None:
        del self._in_hand[job]
        job.started_at, job.ended_at, job.profile, job.notes = part.started_at, part.ended_at, part.profile, part.notes
        job.finish(outcome)
