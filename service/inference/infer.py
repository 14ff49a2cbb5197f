"""The one inference path, for every transport: read, lease, decode, queue, run, encode.

It is a chain of callbacks, since a coroutine would cost more than a small model's run. A step that is heavy for this
request goes to a thread of the CPU budget, and the chain goes on when that ends.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

from modelpool.runtime.core.errors import DeadlineExceededError, ModelpoolError
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import new_trace_id
from modelpool.runtime.core.values import converted
from modelpool.runtime.releases.router import Answered, Experiment, Fitted
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.call import Call, Reply, count_values
from modelpool.service.errors import CallerLeftError, status_of
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record

Respond: TypeAlias = Callable[[Reply | Exception], None]

MANY_VALUES = 64 * 1024
"""Encoding more could hold up the event loop."""


def infer(service: Service, call: Call, record: Record, respond: Respond) -> "Inference":
    """Calls `respond` once, on the event loop, and perhaps before it returns."""
    inference = Inference(service, call, record, respond)
    if call.is_heavy():
        inference.set_timeout(service.repository.longest_timeout())
        inference.after(service.scheduler.compute(call.read_options), inference.find)
    else:
        try:
            call.read_options()
            inference.find()
        except Exception as error:  # noqa: BLE001 - the transport words it
            inference.end(error)
    return inference


class Inference(Job):
    """One request on its way. A transport calls `end` with an error if its caller leaves."""

    _servable: Servable | None = None
    _method: MethodSpec
    _pending: asyncio.Future[Any] | None = None
    _timer: asyncio.TimerHandle | None = None
    _rollout: Experiment | None = None
    _fallback: Fitted | None = None
    """The default version, leased, while a canary has the request."""
    _canarys_error: Exception | None = None

    def __init__(self, service: Service, call: Call, record: Record, respond: Respond) -> None:
        self._service = service
        self._call = call
        self._record = record
        self._respond: Respond | None = respond
        record.arrived = perf_counter()

    def find(self, _: object = None) -> None:
        call, record = self._call, self._record
        model = self._service.repository.model(call.model, call.task)
        record.model = model.name
        if model.rollout is not None and call.version is None:
            self._rollout = model.rollout
        if call.size > SMALL or call.is_packed:
            self._service.byte_budget.check_body(call.size, "unpacks to")
            self._service.byte_budget.hold(record, call.size)
        if servable := model.loaded(call.version):
            self._decode(servable.lease())
        else:
            self._stop_timer()  # the model says why it is late
            loading = asyncio.create_task(model.acquire(call.version, call.timeout))
            self.after(loading, partial(self._note_load, perf_counter()), unwanted=Servable.release)

    def _note_load(self, began: float, servable: Servable) -> None:
        self._record.load_seconds = perf_counter() - began
        self._decode(servable)

    def _decode(self, servable: Servable) -> None:
        call = self._call
        self._servable = self._record.servable = servable
        self._record.version = servable.version
        self._method = method = call.choose(servable)
        if call.is_heavy(method):
            servable.check_room()
            self.set_timeout(servable.timeout)
            self.after(self._service.scheduler.compute(lambda: converted(call.read_inputs(method))), self._submit)
        else:
            self._submit(call.read_inputs(method))

    def _submit(self, inputs: Values) -> None:
        rollout, default = self._rollout, self._servable
        is_picked = rollout and rollout.is_canary and rollout.picks(self._record.head.headers.get(b"x-routing-key"))
        if is_picked and rollout and default and (canary := rollout.fit(self._method, inputs)):
            self._fallback = Fitted(default, self._method, inputs)
            canary.servable.lease()
            self._switch_to(canary)
        else:
            self._queue(inputs)

    def _switch_to(self, other: Fitted) -> None:
        self._servable = self._record.servable = other.servable
        self._method, self._record.version, self.key, self.ended_at = other.method, other.servable.version, None, 0
        try:
            self._queue(other.inputs)
        except ModelpoolError as error:
            self.finish(error)

    def _queue(self, inputs: Values) -> None:
        call, servable = self._call, self._servable
        assert servable is not None
        self.method, self.inputs, self.outputs = self._method.name, inputs, self._method.select_outputs(call.outputs)
        self._seconds = call.timeout_within(servable.timeout)
        self.deadline = self._record.arrived + self._seconds
        if call.options:
            self.options = call.options
        if call.trace:
            self.traced = True
            self._record.trace_id = new_trace_id()
        if servable.submit(self) and self._respond:
            self.set_timeout(servable.timeout)

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, DeadlineExceededError):
            self.end(self._lateness())
            return
        if isinstance(outcome, Exception):
            if (fallback := self._fallback) and self._servable:
                self._fallback, self._canarys_error = None, outcome
                self._servable.release()
                self._switch_to(fallback)
            else:
                self.end(outcome)
            return
        call, record, servable = self._call, self._record, self._servable
        assert servable is not None
        record.job, record.outputs, record.may_be_sampled = self, outcome, call.trace is None
        try:
            if self.notes:
                call.notes = self.notes
                record.remarks = call.remarks()
            outputs = servable.rows_first(self, outcome) if call.by_row else outcome
            if count_values(outputs) > MANY_VALUES:
                self._stop_timer()
                self._service.byte_budget.hold(record, call.reply_size(outputs))
                write = partial(call.write_reply, servable, self._method, outputs, record.trace_id)
                self.after(self._service.scheduler.compute(write), self.end)
                return
            reply = call.write_reply(servable, self._method, outputs, record.trace_id)
        except Exception as error:  # noqa: BLE001 - the transport words it
            self.end(error)
        else:
            self.end(reply)

    def end(self, result: Reply | Exception) -> None:
        """Only the first call counts."""
        respond, self._respond = self._respond, None
        if respond is None:
            return
        if self._timer is not None:
            self._stop_timer()
        if self._pending is not None:
            self._pending.cancel()
        if (servable := self._servable) is not None:
            if self.queued_at and not self.ended_at:
                servable.cancel(self)
            servable.release()
        if self._fallback is not None:
            self._fallback.servable.release()
        record = self._record
        del self._record  # which refers back to us
        respond(result)
        if self._rollout is not None:
            self._tell_the_rollout(self._rollout, record, result)

    def _tell_the_rollout(self, rollout: Experiment, record: Record, result: Reply | Exception) -> None:
        if (answer := record.outputs) is None:
            if self._fallback and isinstance(result, DeadlineExceededError):
                rollout.count_failure(result)
            elif isinstance(result, Exception) and not isinstance(result, CallerLeftError):
                rollout.default_failed += (status_of(result) or (500,))[0] >= 500
        elif rollout.is_canary:
            if self._canarys_error:  # only now is it known that the request was sound
                rollout.count_failure(self._canarys_error)
            rollout.answered += self._fallback is not None
            rollout.latencies["candidate" if self._fallback else "default"].append(self.ended_at - self.started_at)
        elif not self.traced:
            facts = self._method, self.inputs, self.outputs, self.options, answer, self.ended_at - self.started_at
            rollout.shadow(self._service.scheduler, lambda: Answered(record.id.decode(), *facts))

    def after(
        self, future: asyncio.Future[Any], then: Callable[[Any], None], unwanted: Callable[[Any], None] | None = None
    ) -> None:
        """Goes on with the future's result. If the request has ended by then, the result goes to `unwanted`."""

        def resume(_: object) -> None:
            self._pending = None
            try:
                if not future.cancelled() and (take := then if self._respond else unwanted):
                    take(future.result())
                elif not future.cancelled():
                    future.exception()  # or asyncio would log it
            except Exception as error:  # noqa: BLE001 - the transport words it
                self.end(error)

        self._pending = future
        future.add_done_callback(resume)

    def set_timeout(self, most: float) -> None:
        self._stop_timer()
        self._seconds = self._call.timeout_within(most)
        left = self._record.arrived + self._seconds - perf_counter()
        self._timer = asyncio.get_running_loop().call_later(left, lambda: self.end(self._lateness()))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _lateness(self) -> DeadlineExceededError:
        whose = "the request's timeout" if self._seconds == self._call.timeout else "the model's timeout (--timeout)"
        return DeadlineExceededError(f"no answer within {whose} of {self._seconds:g} seconds")
