"""Keeps a graph's state tensors for each session, so that callers neither send nor get them."""

from dataclasses import replace
from functools import partial

import numpy as np

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.errors import InvalidInputError, quote
from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import size_of
from modelpool.runtime.pipeline.composite import Composite


def with_state(pool: Pool) -> Composite:
    own = pool.info.bare
    inputs, outputs = {one.spec.name for one in own.state}, {one.output for one in own.state}
    method = replace(
        own,
        inputs=tuple(spec for spec in own.inputs if spec.name not in inputs),
        outputs=tuple(spec for spec in own.outputs if spec.name not in outputs),
        keeps_state=True,
        state=(),
    )
    examples = {
        name: {key: value for key, value in example.items() if key not in inputs}
        for name, example in pool.info.examples.items()
    }
    info = replace(pool.info, methods={**pool.info.methods, own.name: method}, default=method, bare=method)
    return Composite(replace(info, examples=examples), pool.limits, _Carrier(pool), [pool])


class _Carrier:
    """A JobRunner."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._tensors = pool, pool.info.bare.state
        self._parts: dict[Job, Part] = {}

    def submit(self, job: Job) -> None:
        state: Values = job.own_state().get("tensors") or {
            one.spec.name: one.zeros(job.inputs) for one in self._tensors
        }
        for one in self._tensors:
            for axis, (name, its_axis) in one.sizes.items():
                if (kept := state[one.spec.name].shape[axis]) != (sent := job.inputs[name].shape[its_axis]):
                    raise InvalidInputError(
                        f"input {quote(name)} has {sent} on axis {its_axis}, but the session's state has {kept}"
                    )
        self._parts[job] = part = Part(job, job.inputs | state, partial(self._end, job))
        part.outputs = (*job.outputs, *dict.fromkeys(one.output for one in self._tensors))
        self._pool.submit(part)

    def cancel(self, job: Job) -> None:
        if part := self._parts.pop(job, None):
            self._pool.cancel(part)

    def _end(self, job: Job, part: Part, outcome: Outcome) -> None:
        if self._parts.pop(job, None) is None:  # withdrawn while its own batch was being answered
            return
        part.report_to(job)
        if not isinstance(outcome, Exception):
            # Copies, since a view would keep the whole batch's memory.
            state = {one.spec.name: np.array(outcome[one.output], order="C") for one in self._tensors}
            job.own_state().stage("tensors", state, size_of(state))
        job.finish(outcome)
