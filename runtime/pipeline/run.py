"""Takes a job through steps. Only the event loop's thread calls any of this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Protocol

from modelpool.runtime.core.errors import EngineError, ModelpoolError, quote
from modelpool.runtime.core.job import EndedStep, Job, Outcome, Part
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Profile, Span


class JobRunner(Protocol):
    """What does a step's work: a Servable, a Function, or more steps."""

    def submit(self, job: Job) -> object: ...

    def cancel(self, job: Job) -> None: ...


@dataclass(frozen=True)
class Step:
    name: str
    runner: JobRunner
    needs: tuple[int, ...] = ()
    """The steps that must end first, by position."""
    method: str = ""
    outputs: tuple[str, ...] = ()
    read: Callable[[Values], Values] = dict
    """Its inputs, from the values so far."""
    give: Callable[[Values], Values] = dict
    """The values that its outputs become."""
    call: Callable[[Values], tuple[MethodSpec, Values]] | None = None
    """In place of `method`, `outputs` and `read`, where the values decide."""
    pads: bool = False
    streams: bool = False
    """Whether its results go to the request's stream, if there is one."""
    is_a_member: bool = False
    """Whether it is a model in its own right, whose full queue refuses it, and which errors name."""


class PipelineRun:
    """Starts each step as soon as those that it needs have ended, so independent ones run at once."""

    def __init__(self, job: Job, steps: Sequence[Step], then: Callable[[Outcome], None]) -> None:
        self._job, self._steps, self._then = job, steps, then
        self._values: Values = {}
        self._waiting = list(range(len(steps)))
        self._running: dict[Part, int] = {}
        self._ended: dict[int, Span | None] = {}

    def start(self) -> None:
        self._job.started_at = perf_counter()
        self._values = dict(self._job.inputs)
        self._advance()

    def stop(self) -> None:
        self._waiting.clear()
        while self._running:
            part, index = self._running.popitem()
            self._steps[index].runner.cancel(part)

    def _advance(self) -> None:
        for index in list(self._waiting):
            step = self._steps[index]
            # A step that ends at once has started the next ones already.
            if index in self._waiting and all(map(self._ended.__contains__, step.needs)):
                self._waiting.remove(index)
                try:
                    self._running[part := self._part_for(step)] = index
                    step.runner.submit(part)
                except Exception as error:  # noqa: BLE001 - handed to the caller
                    self._fail(step, error)

    def _part_for(self, step: Step) -> Part:
        method, inputs = step.call(self._values) if step.call else (None, step.read(self._values))
        part = Part(self._job, inputs, self._take)
        part.method, part.outputs = (
            (method.name, method.select_outputs(None)) if method else (step.method, step.outputs)
        )
        part.pads, part.admitted = step.pads, not step.is_a_member
        part.stream = part.stream if step.streams else None
        return part

    def _fail(self, step: Step, error: Exception) -> None:
        if step.is_a_member and isinstance(error, ModelpoolError):
            error = type(error)(f"step {quote(step.name)}: {error}")
        elif step.is_a_member:
            error, cause = EngineError(f"step {quote(step.name)} failed; the server's log has the cause"), error
            error.__cause__ = cause
        self._end(error)

    def _take(self, part: Part, outcome: Outcome) -> None:
        if (index := self._running.pop(part, None)) is None:  # withdrawn while its own batch was being answered
            return
        job, step = self._job, self._steps[index]
        if isinstance(outcome, Exception):
            self._fail(step, outcome)
            return
        try:
            self._values.update(step.give(outcome))
        except Exception as error:  # noqa: BLE001 - handed to the caller
            self._fail(step, error)
            return
        job.steps = (*job.steps, EndedStep(step.name, part.queued_at, part.ended_at, part.profile, part.steps))
        self._ended[index] = span_of(step.name, part, step.needs) if job.traced else None
        if part.notes:
            unseen = dict(job.notes.get("unseen", {}))
            for name, rows in part.notes.get("unseen", {}).items():
                unseen[name] = rows if rows.any() else unseen.get(name, rows)
            job.notes = {**job.notes, **part.notes, "unseen": unseen}
        if len(self._ended) < len(self._steps):
            self._advance()
            return
        if job.traced:
            job.profile = Profile.of_steps([span for _, span in sorted(self._ended.items()) if span])
        self._end(self._values)

    def _end(self, outcome: Outcome) -> None:
        self.stop()
        self._job.ended_at = perf_counter()
        self._then(outcome)


class Steps:
    """A JobRunner that sends each job through the same steps, and answers with all the values."""

    def __init__(self, *steps: Step) -> None:
        self._steps = steps
        self._runs: dict[Job, PipelineRun] = {}

    def submit(self, job: Job) -> None:
        job.queued_at = perf_counter()
        self._runs[job] = run = PipelineRun(job, self._steps, partial(self._end, job))
        run.start()

    def cancel(self, job: Job) -> None:
        if run := self._runs.pop(job, None):
            run.stop()

    def _end(self, job: Job, outcome: Outcome) -> None:
        del self._runs[job]
        job.finish(outcome)


def span_of(name: str, job: Job, needs: tuple[int, ...]) -> Span:
    profile = job.profile or Profile([], (job.ended_at - job.started_at) * 1e6)
    waited, clock = 0.0, job.queued_at
    # Without the time in which it waited for the tracing of a step beside it.
    for start, end in (*sorted(job.warm_ups or ()), (job.started_at, 0)):
        waited, clock = waited + max(0, min(start, job.started_at) - clock), max(clock, start, end)
    return Span(name, profile, needs, waited * 1e6)
