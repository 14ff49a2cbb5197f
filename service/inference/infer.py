"""The one inference path, for every transport: read, lease, decode, queue, run, encode.

It is a chain of callbacks, since a coroutine would cost more than a small model's run. A step that is heavy for this
request goes to a thread of the CPU budget, and the chain goes on when that ends.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, cast

from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import new_trace_id
from modelpool.runtime.core.values import converted
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.call import Call, Reply, count_values
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record

Respond: TypeAlias = Callable[[Reply | Exception], None]

MANY_VALUES = 64 * 1024
"""Encoding more could hold up the event loop."""


def infer(service: Service, call: Call, record: Record, respond: Respond) -> "Inference":
    """Calls `respond` once, on the event loop, and perhaps before it returns."""
    (inference := Inference(service, call, record, respond)).start()
    return inference


class Inference(Job):
    """One request on its way. A transport calls `end` with an error if its caller leaves."""

    _version: LoadedVersion | None = None
    _servable: Servable
    """The leased version's own, or the router in front of it."""
    _pending: asyncio.Future[Any] | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, service: Service, call: Call, record: Record, respond: Respond) -> None:
        self._service = service
        self._call = call
        self._record = record
        self._respond: Respond | None = respond
        record.arrived = record.arrived or perf_counter()

    def start(self) -> None:
        if self._call.is_heavy():
            self._set_timeout(self._service.repository.longest_timeout())
            self._after(self._service.scheduler.compute(self._call.read_options), self._find)
            return
        try:
            self._call.read_options()
            self._find()
        except Exception as error:  # noqa: BLE001 - the transport words it
            self.end(error)

    def _find(self, _: object = None) -> None:
        call, record = self._call, self._record
        self._model = model = self._service.repository.model(call.model, call.tasks)
        record.model = model.name
        if call.size > SMALL or call.is_packed:
            self._service.byte_budget.check_body(call.size, "unpacks to")
            self._service.byte_budget.hold(record, call.size)
        if version := model.loaded(call.version):
            self._decode(version.lease())
        else:
            self._stop_timer()  # the model says why it is late
            loading = asyncio.create_task(model.acquire(call.version, call.timeout))
            self._after(loading, partial(self._note_load, perf_counter()), unwanted=LoadedVersion.release)

    def _note_load(self, began: float, version: LoadedVersion) -> None:
        self._record.load_seconds = perf_counter() - began
        self._decode(version)

    def _decode(self, version: LoadedVersion) -> None:
        call, record = self._call, self._record
        self._version = record.loaded = version
        self._servable, record.version = version.servable, version.version
        if router := self._model.router_for(call.version, version):
            self._servable, self.id, self.asked_outputs = router, record.id, call.outputs
            self.is_picked = (
                router.picks(record.headers.get(b"x-routing-key")) if record.is_picked is None else record.is_picked
            )
        self._method = method = call.choose(version)
        if call.is_heavy(method):
            version.check_room()
            self._set_timeout(version.limits.timeout)
            self._after(self._service.scheduler.compute(lambda: converted(self._read_inputs(version))), self._submit)
        else:
            self._submit(self._read_inputs(version))

    def _read_inputs(self, version: LoadedVersion) -> Values:
        try:
            return self._call.read_inputs(self._method)
        except InvalidInputError as error:
            raise InvalidInputError(version.info.with_task_refusal(str(error))) from None

    def _submit(self, inputs: Values) -> None:
        call, version = self._call, self._version
        assert version is not None
        self.method, self.inputs, self.outputs = self._method.name, inputs, self._method.select_outputs(call.outputs)
        self._seconds = call.timeout_within(version.limits.timeout)
        self.deadline = self._record.arrived + self._seconds
        if call.options:
            self.options = call.options
        if call.trace:
            self.traced = True
            self._record.trace_id = new_trace_id()
        if self._servable.submit(self) and self._respond:
            self._set_timeout(version.limits.timeout)

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            self.end(self._lateness() if isinstance(outcome, DeadlineExceededError) else outcome)
            return
        call, record = self._call, self._record
        version = record.loaded = cast(LoadedVersion, self.served_by or self._version)
        method = version.info.methods[self.method] if self.served_by else self._method
        record.job, record.outputs, record.may_be_sampled = self, outcome, call.trace is None
        try:
            if self.notes:
                call.notes = self.notes
                record.remarks = call.remarks()
            outputs = version.rows_first(self.method, self.inputs, outcome) if call.by_row else outcome
            if count_values(outputs) > MANY_VALUES:
                self._stop_timer()
                self._service.byte_budget.hold(record, call.reply_size(outputs))
                write = partial(call.write_reply, version, method, outputs, record.trace_id)
                self._after(self._service.scheduler.compute(write), self.end)
                return
            reply = call.write_reply(version, method, outputs, record.trace_id)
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
        if self._version is not None:
            if self.queued_at and not self.ended_at:
                self._servable.cancel(self)
            self._version.release()
        if self.served_by:
            self._record.version = self.served_by.version
        del self._record  # which refers back to us
        respond(result)

    def _after(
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

    def _set_timeout(self, most: float) -> None:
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
