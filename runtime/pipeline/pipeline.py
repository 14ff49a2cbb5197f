"""Steps that are other served models."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import is_not
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.collator import count_rows
from modelpool.runtime.core.errors import (
    EngineError,
    InvalidInputError,
    LoadError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    ShapeError,
    quote,
)
from modelpool.runtime.core.job import AwaitedJob, Job, Outcome
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, Servable, run_job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.stats import RunStats
from modelpool.runtime.core.values import conform_all
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.definition import Definition
from modelpool.runtime.pipeline.members import Leases, Members, release
from modelpool.runtime.pipeline.run import PipelineRun, Step
from modelpool.runtime.pipeline.wiring import METHOD, Wire, Wiring, wire


class Pipeline(Composite):
    """It holds no model between requests. Each request leases one version of every member, for its whole way."""

    def __init__(self, name: str, definition: Definition, limits: Limits, members: Members, leases: Leases) -> None:
        """Raises LoadError unless the leased versions fit together."""
        self.name, self.definition, self.stats, self._members = name, definition, RunStats(), members
        wanted = [(step.model, step.version) for step in definition.step]
        self._wiring = wiring = wire(definition, [leases[one].info for one in wanted])
        self._wired: list[ModelInfo] = []
        self._misfit: str | None = None
        examples = {METHOD: example} if (example := _example(wiring, leases)) else {}
        info = ModelInfo(
            "pipeline", {METHOD: wiring.method}, wiring.method, wiring.method, examples=examples, members=wanted
        )
        super().__init__(info, limits, _Runs(self, members))

    async def try_out(self, leases: Leases) -> None:
        """Runs the example, unless that would call a handler that is serving. Raises if no input could pass."""
        if not self.info.examples or any(member.info.handler for member in leases.values()):
            return
        job = AwaitedJob(METHOD, self.info.examples[METHOD], (), perf_counter() + self._limits.timeout)
        job.leases = leases
        try:
            await run_job(self, job)
        except (InvalidInputError, EngineError) as error:
            # Other values could pass, and so could other shapes, if the inputs can have them.
            has_one_shape = all(spec.shape and -1 not in spec.shape[1:] for spec in self.info.default.inputs)
            if isinstance(error, ShapeError) and has_one_shape:
                raise LoadError(f"the trial run failed: {error}") from error
            self.info = replace(self.info, warning=f"it is untried, since made-up inputs didn't run: {error}")
        self.stats = RunStats()

    def problem(self) -> str | None:
        try:
            if leases := self._members.loaded(self.info.members):
                self.wiring_for(leases)
            absence = None if leases else self._members.absence(self.info.members)
        except ModelpoolError as error:
            absence = str(error)
        return absence

    def merge_limit(self, method: MethodSpec) -> int:
        """A failed merged job is run again in parts, so no member may have a handler."""
        try:
            if not (leases := self._members.loaded(self.info.members)):
                return 0
            wires = self.wiring_for(leases).wires
        except ModelpoolError:
            return 0
        if any(member.info.handler for member in leases.values()):
            return 0
        members = ((leases[one.step.model, one.step.version].servable, one.method.name) for one in wires)
        return min(member.merge_limit(member.info.methods[name]) for member, name in members)

    def wiring_for(self, leases: Leases) -> Wiring:
        """Checked again whenever a member's version changes."""
        members = [leases[one].servable for one in self.info.members]
        for member in members:
            if isinstance(member, Pipeline):
                member.wiring_for(leases)
        infos = [member.info for member in members]
        if not self._wired or any(map(is_not, infos, self._wired)):
            self._wired, self._misfit = infos, None
            try:
                wiring = wire(self.definition, infos)
                given = {spec.name for one in self._wiring.wires for spec in one.gives.values()}
                wanted = (spec for spec in wiring.method.inputs if spec.name not in self.info.default.inputs_by_name)
                if new := [spec.name for spec in wanted if not spec.optional or spec.name in given]:
                    step = next(one.step.name for one in wiring.wires if new[0] in one.reads.values())
                    raise LoadError(f"step {quote(step)}: it takes {quote(new[0])}, which no step gives")
                self._wiring, method = wiring, wiring.method
                self.info = replace(self.info, methods={METHOD: method}, default=method, bare=method)
            except LoadError as error:
                self._misfit = f"a member has changed, and no longer fits: {error}"
        if self._misfit:
            raise NotReadyError(self._misfit)
        return self._wiring

    def describe_steps(self) -> list[dict[str, Any]]:
        return [
            {
                **one.step.model_dump(include={"name", "model", "version"}),
                "method": one.method.name,
                "inputs": one.reads,
                "outputs": {own: spec.name for own, spec in one.gives.items()},
                "after": [self._wiring.wires[at].step.name for at in one.needs],
            }
            for one in self._wiring.wires
        ]


class _Runs:
    """The pipeline's JobRunner."""

    def __init__(self, pipeline: Pipeline, members: Members) -> None:
        self.members, self._pipeline = members, pipeline
        self._waiting: dict[Job, asyncio.Task[Leases]] = {}
        self._running: dict[Job, tuple[PipelineRun, Leases]] = {}

    def submit(self, job: Job) -> None:
        job.queued_at = perf_counter()
        with suppress(NotFoundError):
            if leases := job.leases or self.members.loaded(self._pipeline.info.members):
                self._start(job, {wanted: servable.lease() for wanted, servable in leases.items()})
                return
        self._waiting[job] = task = asyncio.create_task(
            self.members.acquire(self._pipeline.name, self._pipeline.definition)
        )
        task.add_done_callback(partial(self._resume, job))

    def cancel(self, job: Job) -> None:
        if task := self._waiting.pop(job, None):
            task.cancel()
        if running := self._running.pop(job, None):
            running[0].stop()
            release(running[1])

    def _resume(self, job: Job, task: asyncio.Task[Leases]) -> None:
        is_wanted = self._waiting.pop(job, None) is not None
        if task.cancelled():
            return
        if not isinstance(error := task.exception(), Exception):
            (partial(self._start, job) if is_wanted else release)(task.result())
        elif is_wanted:
            job.finish(NotReadyError(str(error)) if isinstance(error, LoadError | NotFoundError) else error)

    def _start(self, job: Job, leases: Leases) -> None:
        try:
            wiring = self._pipeline.wiring_for(leases)
        except (ModelpoolError, KeyError) as error:  # a member's own members changed while it was being loaded
            release(leases)
            job.finish(
                error
                if isinstance(error, ModelpoolError)
                else NotReadyError("a member has just changed; send the request again")
            )
            return
        job.leases = leases
        steps = [_step(one, leases[one.step.model, one.step.version].servable, wiring) for one in wiring.wires]
        self._running[job] = (run := PipelineRun(job, steps, partial(self._end, job, wiring))), leases
        run.start()

    def _end(self, job: Job, wiring: Wiring, outcome: Outcome) -> None:
        release(leases := self._running.pop(job)[1])
        versions = {
            name if version is None else f"{name}@{version}": one.version for (name, version), one in leases.items()
        }
        job.notes = {**job.notes, "members": versions}
        if not isinstance(outcome, Exception):
            outcome = {name: outcome[name] for name in wiring.method.output_names if name in outcome}
            job.rows = count_rows(job.inputs) or 1
            self._pipeline.stats.count_run([job], [job])
        job.finish(outcome)


def _step(wire: Wire, member: Servable, wiring: Wiring) -> Step:
    method = member.info.methods[wire.method.name]

    def call(values: Values) -> tuple[MethodSpec, Values]:
        return method, conform_all(method, {own: values[name] for own, name in wire.reads.items() if name in values})

    def give(outputs: Values) -> Values:
        for name in outputs.keys() - wire.gives.keys() - {*wire.reads.values()} if method.is_open_ended else ():
            if name in wiring.method.inputs_by_name:  # another step would take a default in its place
                raise EngineError(f"it gave {quote(name)}, which its trial run didn't; list that in the step's outputs")
        return {
            spec.name: spec.as_tensor(outputs[own]) if spec.kind == "records" and spec.classes else outputs[own]
            for own, spec in wire.gives.items()
            if own in outputs
        }

    return Step(wire.step.name, member, wire.needs, call=call, give=give, is_a_member=True)


def _example(wiring: Wiring, leases: Leases) -> Values | None:
    """Each input's first row in the example of a step that reads it."""
    example: Values = {}
    for one in wiring.wires:
        own = leases[one.step.model, one.step.version].info.examples.get(one.method.name, {})
        example = {
            one.reads[name]: value for name, value in own.items() if one.reads[name] in wiring.method.inputs_by_name
        } | example
    if not all(spec.name in example for spec in wiring.method.required_inputs):
        return None
    has_rows = {spec.name for spec in wiring.method.inputs if spec.shape and spec.shape[0] == -1}
    return {name: value[:1] if name in has_rows else value for name, value in example.items()}
