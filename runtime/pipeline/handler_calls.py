"""Calls a handler that keeps state, or that yields. A generator is taken one result at a time, as it is read."""

from functools import partial
from itertools import count
from time import perf_counter

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Profile
from modelpool.runtime.engines.contract import HandlerSignature
from modelpool.runtime.engines.python.protocol import CLOSE, NEXT, STATE, STREAM

_MOST_RESULTS_TRACED = 10_000


class _Call:
    def __init__(self, job: Job, number: int | None) -> None:
        self.job, self.number, self.times = job, number, list[float]()
        self.part: Part | None = None


class HandlerCalls:
    """A JobRunner. The state travels pickled with each call, so a call that fails changes none of it."""

    def __init__(self, pool: Pool, signature: HandlerSignature) -> None:
        self._pool, self._signature, self._numbers = pool, signature, count()
        self._calls: dict[Job, _Call] = {}

    def submit(self, job: Job) -> None:
        state = {STATE: job.own_state().get("handler")} if self._signature.takes_state else {}
        yields = self._signature.yields and job.method != "before"
        self._calls[job] = call = _Call(job, next(self._numbers) if yields else None)
        job.queued_at = perf_counter()
        self._send(call, job.method, job.inputs | state | ({STREAM: call.number} if yields else {}))

    def cancel(self, job: Job) -> None:
        if (call := self._calls.pop(job, None)) is None:
            return
        if call.part:
            self._pool.cancel(call.part)
        if call.number is not None:
            closing = Part(job, {STREAM: call.number}, lambda *_: None)
            closing.method, closing.deadline = CLOSE, perf_counter() + self._pool.limits.timeout
            self._pool.submit(closing)

    def _send(self, call: _Call, method: str, inputs: Values) -> None:
        if call.job in self._calls:
            call.part = part = Part(call.job, inputs, partial(self._take, call))
            part.method = method
            self._pool.submit(part)

    def _take(self, call: _Call, part: Part, outcome: Outcome) -> None:
        job, call.part = call.job, None
        job.started_at = job.started_at or part.started_at
        if type(outcome) is dict and STATE in outcome:
            job.own_state().stage("handler", pickled := outcome.pop(STATE), len(pickled))
        if call.number is not None and type(outcome) is dict and outcome:
            call.times += [part.ended_at] * (job.traced and len(call.times) < _MOST_RESULTS_TRACED)
            if job.stream:
                job.stream.put(outcome)
                job.stream.when_ready(partial(self._send, call, NEXT, {STREAM: call.number}))
                return
        if job in self._calls:
            job.ended_at = part.ended_at
            job.profile = Profile.of_results(job.started_at, call.times) if call.times else part.profile
            self.cancel(job)
            job.finish(outcome)
