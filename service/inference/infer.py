"""The one inference path, for every transport: read, lease, decode, queue, run, encode.

It is a chain of callbacks, since a coroutine would cost more than a small model's run. A step that is heavy for this
request goes to a thread of the CPU budget, and the chain goes on when that ends.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, cast

from modelpool.runtime.core.errors import (
    ConflictError,
    DeadlineExceededError,
    InvalidInputError,
    ModelpoolError,
    NotFoundError,
    quote,
)
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import new_trace_id
from modelpool.runtime.core.values import converted, only_asked
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.lifecycle.sessions import Session
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.call import EVENTS_TYPE, Call, Reply, count_values
from modelpool.service.dialects.options import set_option
from modelpool.service.errors import saying_that_the_session_ended
from modelpool.service.inference.state import Service
from modelpool.service.inference.streams import Outlet, Results
from modelpool.service.observers.record import Record

Respond: TypeAlias = Callable[[Reply | Exception], None]

SESSION_HEADER = b"x-session"
MANY_VALUES = 64 * 1024
"""Encoding more could hold up the event loop."""


def infer(service: Service, call: Call, record: Record, respond: Respond, outlet: Outlet | None = None) -> "Inference":
    """Calls `respond` once, on the event loop, and perhaps before it returns. A stream's reply is its last event."""
    (inference := Inference(service, call, record, respond)).outlet = outlet
    inference.start()
    return inference


class Inference(Job):
    """One request on its way. A transport calls `end` with an error if its caller leaves."""

    outlet: Outlet | None = None
    stream: Results | None = None
    _session: Session | None = None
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

    @property
    def is_open(self) -> bool:
        return self._respond is not None

    async def found(self) -> None:
        """Waits until it has its version, and its place in its session, or has ended."""
        while self._pending and self._version is None:
            await asyncio.wait([self._pending])
            await asyncio.sleep(0)

    def _find(self, _: object = None) -> None:
        call, record = self._call, self._record
        self._model = model = self._service.repository.model(call.model, call.tasks)
        record.model = model.name
        if call.size > SMALL or call.is_packed:
            self._service.byte_budget.check_body(call.size, "unpacks to")
            self._service.byte_budget.hold(record, call.size)
        if SESSION_HEADER in record.headers:
            set_option(call, "session", record.headers[SESSION_HEADER].decode("latin-1"))
        if call.session and not call.opens_session:
            self._enter(model.sessions.find(self._service.keys.owner(record.headers), call.session))
        elif version := model.loaded(call.version):
            self._begin(version.lease())
        else:
            self._stop_timer()  # the model says why it is late
            loading = asyncio.create_task(model.acquire(call.version, call.timeout))
            self._after(loading, partial(self._note_load, perf_counter()), unwanted=LoadedVersion.release)

    def _note_load(self, began: float, version: LoadedVersion) -> None:
        self._record.load_seconds = perf_counter() - began
        self._begin(version)

    def _begin(self, leased: LoadedVersion) -> None:
        if not self._call.opens_session:
            self._decode(leased)
            return
        try:
            self._enter(
                self._model.sessions.open(leased, self._service.keys.owner(self._record.headers), self._call.session)
            )
        finally:
            leased.release()

    def _enter(self, session: Session) -> None:
        version = session.version
        if self._call.version not in (None, version.version):
            raise ConflictError(f"the session is on version {version.version}, not {quote(self._call.version)}")
        turn = asyncio.get_running_loop().create_future()
        may_run = session.enter(self, lambda: None if turn.done() else turn.set_result(version))
        self._session, self.state, self._version = session, session.state, version.lease()
        self._record.version = version.version
        if self._call.closes_session:
            session.close()
        if may_run:
            self._decode(version)
        else:
            self._set_timeout(version.limits.timeout)
            self._after(turn, self._decode)

    def _decode(self, version: LoadedVersion) -> None:
        call, record = self._call, self._record
        self._version = record.loaded = version
        self._servable, record.version = version.servable, version.version
        if self._session:
            if self._session.is_lost:
                raise NotFoundError("the session has ended, since an earlier request in it failed")
        elif router := self._model.router_for(call.version, version):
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
        if self._method.streams and (call.wants_events or self._method.lists_results):
            self.stream = Results(self._record.arrived, self._take_result, self.outlet if call.wants_events else None)
        if self._servable.submit(self) and self._respond:
            self._set_timeout(version.limits.timeout)

    def _take_result(self, result: Values, waited: float, is_first: bool) -> None:
        if self.stream is None:
            return
        version = cast(LoadedVersion, self.served_by or self._version)
        (version.stats.first_result_seconds if is_first else version.stats.result_gap_seconds).observe(waited)
        try:
            if self._call.wants_events:
                self._send_event(version, version.info.methods.get(self.method, version.info.default), result)
            else:
                self.stream.gather(only_asked(result, self.outputs), self._service.settings.max_body)
        except Exception as error:  # noqa: BLE001 - the transport words it
            self.end(error)

    def _send_event(self, version: LoadedVersion, method: MethodSpec, result: Values) -> None:
        assert self.outlet is not None
        self._call.reply_size(result := only_asked(result, self.outputs))
        self.outlet.write_event(self._call.write_event(version, method, result))

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            self.end(self._lateness() if isinstance(outcome, DeadlineExceededError) else outcome)
            return
        call, record = self._call, self._record
        version = record.loaded = cast(LoadedVersion, self.served_by or self._version)
        method = version.info.methods[self.method] if self.served_by else self._method
        record.job, record.outputs = self, outcome
        record.may_be_sampled = call.trace is None and not (method.streams or method.keeps_state)
        try:
            if self.notes:
                call.notes = self.notes
                record.remarks = call.remarks()
            if call.wants_events:
                if outcome and not (self.stream and self.stream.has_begun):
                    self._send_event(version, method, outcome)
                reply = [EVENTS_TYPE], call.write_last_event(record.trace_id)
            elif self.stream:
                write = partial(call.write_results, version, method, self.stream.gathered, record.trace_id)
                self._write_off_the_loop(write, self.stream.size)
                return
            else:
                outputs = version.rows_first(self.method, self.inputs, outcome) if call.by_row else outcome
                if count_values(outputs) > MANY_VALUES:
                    write = partial(call.write_reply, version, method, outputs, record.trace_id)
                    self._write_off_the_loop(write, call.reply_size(outputs))
                    return
                reply = call.write_reply(version, method, outputs, record.trace_id)
        except Exception as error:  # noqa: BLE001 - the transport words it
            self.end(error)
        else:
            self.end(reply)

    def _write_off_the_loop(self, write: Callable[[], Reply], size: int) -> None:
        self._stop_timer()
        self._service.byte_budget.hold(self._record, size)
        self._after(self._service.scheduler.compute(write), self.end)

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
        if self._session:
            result = self._leave(self._session, result)
        del self._record  # which refers back to us, as these do
        self.stream = self.outlet = None
        respond(result)

    def _leave(self, session: Session, result: Reply | Exception) -> Reply | Exception:
        try:
            if not isinstance(result, Exception):
                session.keep()
        except ModelpoolError as error:
            result = error
        was_lost = session.is_lost
        session.leave(self)
        if isinstance(result, Exception) and (self._call.closes_session or session.is_lost > was_lost):
            return saying_that_the_session_ended(result)
        return result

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
