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

import orjson

from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError
from modelpool.runtime.core.job import EndedCall, Job, Outcome
from modelpool.runtime.core.rows import slice_rows
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import converted
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.service.dialects.call import Call, Reply, count_values
from modelpool.service.dialects.routes import Match
from modelpool.service.formats.json_reader import ParsedJson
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
    share: "tuple[_Merged, int] | None" = None
    """The job that answered it with others, and its place among them."""

    def call_for(self, body: ParsedJson) -> Call:
        call = self.route[0](self.route[1], self.query, self.headers, b"")
        call.parsed = body
        return call

    @cached_property
    def job(self) -> Job | None:  # type: ignore[override]
        """Made only for the few requests that an observer samples."""
        return self.share and self.share[0].job_of(self.share[1])


class Transport(Protocol):
    def infer_alone(self, request: Any) -> None: ...

    def respond_to_all(self, requests: Sequence[Any], results: Sequence[Result]) -> None: ...


Member: TypeAlias = tuple[Request, Any, int, list[list[Any]]]
"""A request, its parsed body, its number of rows, and the lists in that body which hold them."""


def infer_merged(service: Service, transport: Transport, members: list[Member]) -> None:
    if len(members) == 1:
        transport.infer_alone(members[0][0])
        return
    _Merged(service, transport, members).start()


class _Merged(Inference):
    _ended: Sequence[EndedCall] = ()
    """A handler's calls, as far as they have been answered."""

    def __init__(self, service: Service, transport: Transport, members: list[Member]) -> None:
        first, self.parts, self.requests = members[0][0], [member[2] for member in members], len(members)
        record = Record(first.verb, first.path, first.query, first.headers, None)
        record.arrived, record.is_picked = first.arrived, first.is_picked
        super().__init__(service, first.call_for(_joined_body(members)), record, self._settle)
        self._transport, self._members, self._arrived = transport, members, record.arrived

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            super().finish(outcome)
            return
        members, self._members = self._members, []
        self._answer(members, 0, slice_rows(outcome, self.parts), count_values(outcome))
        self.end(_ANSWERED)

    def finish_parts(self, ended: Sequence[EndedCall], begun: int) -> None:
        start, self._ended = len(self._ended), ended
        members, outcomes = self._members, [call[1] for call in ended[start:]]
        self._members, unbegun = members[len(outcomes) : begun - start], members[begun - start :]
        values = sum(count_values(outcome) for outcome in outcomes if type(outcome) is dict)
        self._answer(members[: len(outcomes)], start, outcomes, values)
        self._go_again([member] for member in unbegun)
        if not self._members:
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

    def _answer(self, members: list[Member], start: int, outcomes: Sequence[Outcome], values: int) -> None:
        if not members:
            return
        version = cast(LoadedVersion, self.served_by or self._version)
        requests, name, number = [member[0] for member in members], version.name, version.version
        arrived, may_be_sampled = self._arrived, self._call.trace is None
        for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True), start):
            request.model, request.version, request.loaded, request.arrived = name, number, version, arrived
            if type(outcome) is dict:
                request.share, request.outputs, request.may_be_sampled = (self, index), outcome, may_be_sampled
        if values <= MANY_VALUES:
            self._transport.respond_to_all(requests, self._write(self._call, version, members, start, outcomes))
        else:
            for index, (member, outcome) in enumerate(zip(members, outcomes, strict=True), start):
                self._answer_off_the_loop(version, member, index, outcome)

    def _answer_off_the_loop(self, version: LoadedVersion, member: Member, index: int, outcome: Outcome) -> None:
        def respond(work: asyncio.Future[list[Result]]) -> None:
            self._transport.respond_to_all([member[0]], work.result())

        try:
            if type(outcome) is dict:
                self._service.byte_budget.hold(member[0], self._call.reply_size(outcome))
        except Exception as error:  # noqa: BLE001 - the transport words it
            outcome = error
        write = partial(self._write, copy(self._call), version, [member], index, [outcome])
        self._service.scheduler.compute(write).add_done_callback(respond)

    def _write(
        self, call: Call, version: LoadedVersion, members: list[Member], start: int, outcomes: Sequence[Outcome]
    ) -> list[Result]:
        method = version.info.methods[self.method]
        results: list[Result] = []
        unseen = slice_rows(self.notes["unseen"], self.parts) if self.notes.get("unseen") else None
        call.notes = self.notes
        remarks = call.remarks() if self.notes else None
        for index, ((request, body, rows, _), outputs) in enumerate(zip(members, outcomes, strict=True), start):
            if isinstance(outputs, Exception):
                results.append(outputs)
                continue
            try:
                if unseen:
                    call.notes = {**self.notes, "unseen": unseen[index]}
                    remarks = call.remarks()
                if remarks:
                    request.remarks = remarks
                if call.by_row and (rows > 1 or self._ended):  # a batch's answer has been seen to hold its rows
                    outputs = version.rows_first(self.method, self._own_inputs[index], outputs)
                result: Result = call.write_own_reply(body, version, method, outputs)
            except Exception as error:  # noqa: BLE001 - the transport words it
                result = error
            results.append(result)
        return results

    def _settle(self, error: Result) -> None:
        """Called as the job ends, for the requests that have no answer."""
        members, self._members, half = self._members, [], len(self._members) // 2
        if isinstance(error, DeadlineExceededError):
            self._answer(members, 0, [error] * len(members), 0)
        elif isinstance(error, InvalidInputError):
            self._go_again(filter(None, (members[:half], members[half:])))
        else:  # any other fault would only be met again
            self._go_again([member] for member in members)

    def _go_again(self, batches: Iterable[list[Member]]) -> None:
        for members in batches:
            members[0][0].arrived = self._arrived
            infer_merged(self._service, self._transport, members)


def _joined_body(members: list[Member]) -> ParsedJson:
    first, texts = members[0][0], b"".join([member[0].body for member in members])
    # A parse of its own, so that the first request's lists stay as they are in case the batch is halved.
    _, _, lists, _ = first.route[0].parse_for_merging(body := orjson.loads(first.body))
    for at, joined in enumerate(lists):
        for member in members[1:]:
            joined += member[3][at]
    first.route[0].set_merged_rows(body, sum([member[2] for member in members]))
    return ParsedJson(body, b"true" in texts or b"false" in texts)
