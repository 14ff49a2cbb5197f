"""Takes a batch of requests along the inference path as one request that has all their rows.

If that fails, the batch is halved, so an error is only ever met by the one request that causes it. A handler's calls
are never repeated: its worker gives each request an outcome of its own.
"""

import asyncio
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Protocol, TypeAlias, cast

from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError
from modelpool.runtime.core.job import EndedCall, Job, Outcome
from modelpool.runtime.core.rows import slice_rows
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import converted
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.service.dialects.call import Call, Reply, count_values
from modelpool.service.dialects.merging import Mergeable
from modelpool.service.dialects.routes import Match
from modelpool.service.inference.infer import MANY_VALUES, Inference
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record

Result: TypeAlias = Reply | Exception
_ANSWERED: Reply = [], b""
"""How the whole ends once each of its requests has had a reply."""


class Request(Record):
    """A whole request that has been let in."""

    route: Match
    body: bytes
    parsed: Mergeable
    share: "tuple[_Merged, int] | None" = None
    """The job that answered it with others, and its place among them."""

    @cached_property
    def job(self) -> Job | None:  # type: ignore[override]
        """Made only for the few requests that an observer samples."""
        return self.share and self.share[0].job_of(self.share[1])


class Transport(Protocol):
    def infer_alone(self, request: Any) -> None: ...

    def respond_to_all(self, requests: Sequence[Any], results: Sequence[Result]) -> None: ...


def call_for(requests: Sequence[Request]) -> Call:
    """For requests of one form."""
    first = requests[0]
    call = first.route[0](first.route[1], first.query, first.headers, b"")
    call.merge([one.body for one in requests], [one.parsed for one in requests])
    return call


def infer_merged(service: Service, transport: Transport, requests: list[Request]) -> None:
    if len(requests) == 1:
        transport.infer_alone(requests[0])
    else:
        _Merged(service, transport, requests).start()


class _Merged(Inference):
    _ended: Sequence[EndedCall] = ()
    """A handler's calls, as far as they have been answered."""

    def __init__(self, service: Service, transport: Transport, requests: list[Request]) -> None:
        first, self.parts, self.requests = requests[0], [one.parsed[1] for one in requests], len(requests)
        record = Record(first.verb, first.path, first.query, first.headers, None)
        record.arrived, record.is_picked = first.arrived, first.is_picked
        super().__init__(service, call_for(requests), record, self._settle)
        self._transport, self._waiting, self._arrived = transport, requests, record.arrived

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            super().finish(outcome)
            return
        requests, self._waiting = self._waiting, []
        self._answer(requests, 0, slice_rows(outcome, self.parts), count_values(outcome))
        self.end(_ANSWERED)

    def finish_parts(self, ended: Sequence[EndedCall], begun: int) -> None:
        start, self._ended = len(self._ended), ended
        requests, outcomes = self._waiting, [call[1] for call in ended[start:]]
        self._waiting, unbegun = requests[len(outcomes) : begun - start], requests[begun - start :]
        values = sum(count_values(outcome) for outcome in outcomes if type(outcome) is dict)
        self._answer(requests[: len(outcomes)], start, outcomes, values)
        self._go_again([request] for request in unbegun)
        if not self._waiting:
            self.ended_at = perf_counter()
            self.end(_ANSWERED)

    def job_of(self, index: int) -> Job:
        job = copy(self)
        job.inputs, job.parts, job.requests = self._own_inputs[index], (), 1
        if self._ended:
            job.note_times(self._ended[index])
        return job

    @cached_property
    def _own_inputs(self) -> list[Values]:
        return slice_rows(converted(self.inputs), self.parts)

    def _answer(self, requests: list[Request], start: int, outcomes: Sequence[Outcome], values: int) -> None:
        if not requests:
            return
        version = cast(LoadedVersion, self.served_by or self._version)
        name, number = version.name, version.version
        arrived, may_be_sampled = self._arrived, self._call.trace is None
        for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True), start):
            request.model, request.version, request.loaded, request.arrived = name, number, version, arrived
            if type(outcome) is dict:
                request.share, request.outputs, request.may_be_sampled = (self, index), outcome, may_be_sampled
        if values <= MANY_VALUES:
            self._transport.respond_to_all(requests, self._write(self._call, version, requests, start, outcomes))
        else:
            for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True), start):
                self._answer_off_the_loop(version, request, index, outcome)

    def _answer_off_the_loop(self, version: LoadedVersion, request: Request, index: int, outcome: Outcome) -> None:
        def respond(work: asyncio.Future[list[Result]]) -> None:
            self._transport.respond_to_all([request], work.result())

        try:
            if type(outcome) is dict:
                self._service.byte_budget.hold(request, self._call.reply_size(outcome))
        except Exception as error:  # noqa: BLE001 - the transport words it
            outcome = error
        write = partial(self._write, copy(self._call), version, [request], index, [outcome])
        self._service.scheduler.compute(write).add_done_callback(respond)

    def _write(
        self, call: Call, version: LoadedVersion, requests: list[Request], start: int, outcomes: Sequence[Outcome]
    ) -> list[Result]:
        method = version.info.methods[self.method]
        results: list[Result] = []
        unseen = slice_rows(self.notes["unseen"], self.parts) if self.notes.get("unseen") else None
        call.notes = self.notes
        remarks = call.remarks() if self.notes else None
        for index, (request, outputs) in enumerate(zip(requests, outcomes, strict=True), start):
            if isinstance(outputs, Exception):
                results.append(outputs)
                continue
            try:
                if unseen:
                    call.notes = {**self.notes, "unseen": unseen[index]}
                    remarks = call.remarks()
                if remarks:
                    request.remarks = remarks
                if call.by_row and (
                    request.parsed[1] > 1 or self._ended
                ):  # a batch's answer has been seen to hold its rows
                    outputs = version.rows_first(self.method, self._own_inputs[index], outputs)
                result: Result = call.write_own_reply(request.parsed[2], version, method, outputs)
            except Exception as error:  # noqa: BLE001 - the transport words it
                result = error
            results.append(result)
        return results

    def _settle(self, error: Result) -> None:
        """Called as the job ends, for the requests that have no answer."""
        requests, self._waiting, half = self._waiting, [], len(self._waiting) // 2
        if isinstance(error, DeadlineExceededError):
            self._answer(requests, 0, [error] * len(requests), 0)
        elif isinstance(error, InvalidInputError):
            self._go_again(filter(None, (requests[:half], requests[half:])))
        else:  # any other fault would only be met again
            self._go_again([request] for request in requests)

    def _go_again(self, batches: Iterable[list[Request]]) -> None:
        for requests in batches:
            requests[0].arrived = self._arrived
            infer_merged(self._service, self._transport, requests)
