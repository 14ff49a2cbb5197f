"""A user's handler, wired around a model or standing in for one."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from modelpool.runtime.batching.calls import HandlerWorkers
from modelpool.runtime.core.errors import LoadError, ModelpoolError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.servable import Servable, Trial
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.engines.python.protocol import ANSWER, CARRIED, FOR_THE_MODEL, METHOD, HandlerFailedError
from modelpool.runtime.library.samples import guesses
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.run import Step, Steps
from modelpool.runtime.pipeline.wrapped import Wrapped


class Handled(Wrapped):
    """`before`, the model, then `after`. It owns the model and the workers."""

    def __init__(self, core: Servable, workers: HandlerWorkers) -> None:
        outline, self._workers = workers.outline, workers
        steps = [Step("before", workers, method="before")] if "before" in outline.functions else []
        steps.append(
            Step(
                "run", core, (0,) * len(steps), call=self._call_the_model, give=lambda outputs: {FOR_THE_MODEL: outputs}
            )
        )
        if "after" in outline.functions:
            steps.append(Step("after", workers, (len(steps) - 1,), "after", read=self._for_after))
        method = MethodSpec(METHOD, outline.inputs, (), is_open_ended=True)
        super().__init__(core, method, Steps(*steps), True, {})
        self.task, self.task_method, self.handler = None, None, outline.functions

    def shrinker(self) -> Callable[[], None]:
        steps = super().shrinker(), self._workers.shrinker()

        def release() -> None:
            for step in steps:
                step()

        return release

    def close(self) -> None:
        self._workers.close()
        super().close()

    def _call_the_model(self, values: Values) -> tuple[MethodSpec, Values]:
        if FOR_THE_MODEL in values:
            return self._core.methods[values[FOR_THE_MODEL][0]], values[FOR_THE_MODEL][1]
        method = self._core.method(self._workers.outline.models_method)
        return method, {name: values[name] for name in method.inputs_by_name if name in values}

    def _for_after(self, values: Values) -> Values:
        if (reads := self._workers.outline.after_reads) is None:
            return dict(values)
        outputs = {name: value for name, value in values[FOR_THE_MODEL].items() if name in reads}
        return {name: values[name] for name in (*reads, CARRIED) if name in values} | {FOR_THE_MODEL: outputs}

    def _answer(self, job: Job, values: Values) -> Values:
        answer: Values = values[ANSWER if ANSWER in values else FOR_THE_MODEL]
        return answer


class HandlerAlone(Composite):
    """`predict` as the whole model. It owns the workers."""

    engine, max_batch = "python", 1

    def __init__(self, workers: HandlerWorkers, size: int) -> None:
        super().__init__(Steps(Step("predict", workers, method="predict")))
        self._workers, self._size, self.handler = workers, size, workers.outline.functions
        self.own_method = MethodSpec(METHOD, workers.outline.inputs, (), is_open_ended=True)
        self.methods, self.trial = {METHOD: self.own_method}, Trial(self.own_method, None)

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return [Operator("Python", name, preferred_compute_unit="cpu") for name in self._workers.outline.functions]

    def describe(self) -> dict[str, Any]:
        return self._describe_alone(self._workers.clones, self._workers.threads, "a handler sees one request at a time")

    def memory(self) -> dict[str, int | None]:
        return {"weights_bytes": self._size, "scratch_bytes": None}

    def shrinker(self) -> Callable[[], None]:
        self.last_run = None
        return self._workers.shrinker()

    def close(self) -> None:
        self._workers.close()

    def _answer(self, job: Job, values: Values) -> Values:
        self._count(job)
        self.last_run = job.ended_at
        answer: Values = values[ANSWER]
        return answer


async def try_out(handled: Handled | HandlerAlone, example: Values | None, before: Trial | None) -> None:
    """Learns its outputs from a run. Raises if it fails on the user's example, or on what the version before took.

    No caller's request is used, since the user's code may have effects. The worker that ran the trial is replaced.
    """
    earlier = before.handler_sample if before else None
    inherited = _fitting(handled.own_method, earlier)
    tries = [example] if example else [*filter(None, [inherited]), *_made_up(handled)]
    for inputs in tries:
        try:
            _describe_outputs(handled, await _run(handled, inputs))
        except (ModelpoolError, HandlerFailedError) as error:
            why = getattr(error, "summary", error)
            is_the_last_chance = bool(earlier) and not inherited and inputs is tries[-1]
            if inputs is example or _shows_a_fault(error, inputs is inherited, is_the_last_chance):
                raise LoadError(f"the trial run failed: {why}") from error
        else:
            handled.own_example = inputs
            break
    else:
        handled.warning = f"its handler is untried, since made-up inputs didn't run: {why}"
    handled.trial = replace(handled.trial, handler_sample=handled.own_example or {})
    await asyncio.to_thread(handled._workers.restart)


def _shows_a_fault(error: Exception, ran_before: bool, would_replace_a_tried_version: bool) -> bool:
    """A ValueError may be a new rule of the owner's, and made-up values may break a sound handler."""
    if not isinstance(error, HandlerFailedError):
        return False
    return error.is_for_any_input or ran_before or (would_replace_a_tried_version and not error.is_a_lookup)


def _fitting(method: MethodSpec, inputs: Values | None) -> Values | None:
    try:
        return conform_all(method, inputs) if inputs else None
    except ModelpoolError:
        return None


def _made_up(handled: Handled | HandlerAlone) -> list[Values]:
    """An input that the model has too is likeliest to run with the model's own sample."""
    method, models_own = handled.own_method, dict(handled.trial.sample or {})
    if len(arrays := [spec.name for spec in method.inputs if spec.shape is None]) == len(models_own) == 1:
        models_own = {arrays[0]: models_own.popitem()[1]}
    tries = [guess | handled._workers.outline.examples for guess in guesses(method)]
    models_own = {name: value for name, value in models_own.items() if _fitting(method, tries[0] | {name: value})}
    return [*filter(None, [_fitting(method, tries[0] | models_own)] if models_own else []), *tries]


async def _run(handled: Composite, inputs: Values) -> Values:
    return await handled.run(AwaitedJob(METHOD, inputs, (), perf_counter() + handled.timeout))


def _describe_outputs(handled: Composite, answer: Values) -> None:
    handled.own_method = replace(handled.own_method, outputs=tuple(map(_spec_of, answer, answer.values())))
    handled.methods = {**handled.methods, METHOD: handled.own_method}
    if handled.trial.method.name == METHOD:
        handled.trial = replace(handled.trial, method=handled.own_method)


def _spec_of(name: str, value: Any) -> TensorSpec:
    """An empty list shows no type."""
    if isinstance(value, np.ndarray) and value.size:
        return TensorSpec(name, "string" if value.dtype.hasobject else value.dtype.name, (-1,) * value.ndim)
    return TensorSpec(name, "string", (-1,) if isinstance(value, list | np.ndarray) else (), kind="json")
