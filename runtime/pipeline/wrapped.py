"""A model with one more method, which is made of steps around it."""

from collections.abc import Callable, Mapping
from typing import Any

from modelpool.runtime.core.job import Job
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.run import JobRunner


class Wrapped(Composite):
    """It owns `core`, whose own methods stay as they are. If it `leads`, the new method is the default."""

    def __init__(
        self, core: Servable, method: MethodSpec, runner: JobRunner, leads: bool, described: Mapping[str, Any]
    ) -> None:
        self._core, self._leads, self._described, last_run = core, leads, described, core.last_run
        super().__init__(runner)
        self.own_method, self.methods, self.last_run = method, {**core.methods, method.name: method}, last_run
        self.engine, self.trial, self.stats, self.max_batch = core.engine, core.trial, core.stats, core.max_batch
        self.task, self.task_method, self.refusal = core.task, core.task_method, core.refusal
        self.properties, self.warning = core.properties, core.warning
        self.set_limits(core.timeout, core.max_queue)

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
            return self.own_method if self._leads else self._core.method()
        return super().method(name)

    def example(self, method: MethodSpec) -> Values | None:
        return self.own_example if method is self.own_method else self._core.example(method)

    @property
    def depth(self) -> int:
        return max(self._core.depth, super().depth)

    def check_room(self) -> None:
        """Requests are counted, not the rows that they put in the model's queue."""
        (super().check_room if self._in_hand else self._core.check_room)()

    def submit(self, job: Job) -> bool:
        return super().submit(job) if job.method == self.own_method.name else self._core.submit(job)

    def cancel(self, job: Job) -> None:
        (super().cancel if job.method == self.own_method.name else self._core.cancel)(job)

    def rows_first(self, job: Job, outputs: Values) -> Values:
        return (super().rows_first if job.method == self.own_method.name else self._core.rows_first)(job, outputs)

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return await self._core.plan(self._core.method() if method is self.own_method else method)

    def describe(self) -> dict[str, Any]:
        return self._core.describe() | dict(self._described)

    def memory(self) -> dict[str, int | None]:
        return self._core.memory()

    def shrinker(self) -> Callable[[], None]:
        return self._core.shrinker()

    def close(self) -> None:
        self._core.close()

    def _answer(self, job: Job, values: Values) -> Values:
        return values
