"""Answers the small requests that arrived in one turn of the event loop, a batch at a time.

Requests of one form, for a cheap model whose batching is proved, are decoded, run and observed as one. If anything
goes wrong with a batch it is halved, so an error is only ever met by one request, in `infer`.
"""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeAlias

import orjson

from modelpool.runtime.batching.collator import count_rows
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError, ModelpoolError
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.releases.router import Router
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.call import Call, Reply, count_values
from modelpool.service.dialects.merging import UNMERGEABLE, has_each_field_once
from modelpool.service.dialects.routes import Match
from modelpool.service.inference.infer import MANY_VALUES
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record

LARGEST_MERGED = 16 * 1024
"""A larger body costs more to parse than it would save."""


class Request(Record):
    """A whole request that has been let in."""

    route: Match
    body: bytes


class Transport(Protocol):
    def infer_alone(self, request: Any) -> None: ...

    def respond_to_all(self, requests: Sequence[Any], replies: Sequence[Reply]) -> None: ...


_Member: TypeAlias = tuple[Request, Any, int, list[list[Any]]]
"""A request, its parsed body, its number of rows, and the lists in that body which hold them."""


def infer_all(service: Service, transport: Transport, requests: Sequence[Request]) -> None:
    groups: defaultdict[Hashable, list[_Member]] = defaultdict(list)
    for request in requests:
        text, head, route = request.body, request.head, request.route
        header = head.headers.get
        try:
            form, rows, lists, fields = route[0].parse_for_merging(body := orjson.loads(text))
            if text.count(b":") != fields and not has_each_field_once(text, body):
                raise ValueError
            key = (
                route,
                form,
                head.query,
                header(b"content-type"),
                header(b"accept"),
                header(b"inference-header-content-length"),
            )
            groups[key].append((request, body, rows, lists))
        except UNMERGEABLE:
            transport.infer_alone(request)
    for members in groups.values():
        if len(members) == 1 or (target := _find(service, members[0][0])) is None:
            for member in members:
                transport.infer_alone(member[0])
            continue
        version, pool, router = target
        if router:
            members = [one for one in members if not _is_diverted(router, one[0], transport)]
        for batch in _batches(members, pool):
            _Batch(transport, service, version, pool, router, batch).start()


def _call_for(request: Request, body: bytes) -> Call:
    call = request.route[0](request.route[1], request.head.query, request.head.headers, body)
    call.read_options()
    return call


def _find(service: Service, request: Request) -> tuple[LoadedVersion, Pool, Router | None] | None:
    """None unless requests like this one can run as one."""
    try:
        call = _call_for(request, request.body)
        model = service.repository.model(call.model)
        if (version := model.loaded(call.version)) is None or not isinstance(pool := version.servable, Pool):
            return None
        if call.can_be_merged() and pool.takes_merged_jobs(call.choose(version)):
            return version, pool, model.router if call.version is None else None
    except ModelpoolError:
        pass
    return None


def _is_diverted(router: Router, request: Request, transport: Transport) -> bool:
    """A request that is picked for the canary or the shadow goes through the router by itself."""
    request.is_picked = router.picks(request.head.headers.get(b"x-routing-key"))
    if request.is_picked:
        transport.infer_alone(request)
    return request.is_picked


def _batches(members: list[_Member], pool: Pool) -> Iterator[list[_Member]]:
    batch: list[_Member] = []
    rows = size = 0
    most_rows = pool.room_for_merged_rows()
    for member in members:
        rows, size = rows + member[2], size + len(member[0].body)
        if batch and (rows > most_rows or size > SMALL):
            yield batch
            batch, rows, size, most_rows = [], member[2], len(member[0].body), pool.room_for_merged_rows()
        batch.append(member)
    if batch:
        yield batch


class _Batch(Job):
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        transport: Transport,
        service: Service,
        version: LoadedVersion,
        pool: Pool,
        router: Router | None,
        members: list[_Member],
    ) -> None:
        self._transport, self._service, self._members = transport, service, members
        self._version, self._pool, self._router = version, pool, router
        self._is_leased = False

    def start(self) -> None:
        if len(self._members) == 1:
            self._transport.infer_alone(self._members[0][0])
            return
        self._arrived = self._members[0][0].arrived or perf_counter()
        self.parts, self._is_leased = [member[2] for member in self._members], bool(self._version.lease())
        try:
            self._call = call = _call_for(self._members[0][0], self._joined_body())
            self._method = method = call.choose(self._version)
            self.method, self.inputs, self.outputs = (
                method.name,
                call.read_inputs(method),
                method.select_outputs(call.outputs),
            )
            if count_rows(self.inputs) != sum(self.parts):
                raise InvalidInputError("its lists are not rows")
            self.deadline = self._arrived + call.timeout_within(self._version.limits.timeout)
            if self._pool.submit(self) and self._is_leased:
                self._timer = asyncio.get_running_loop().call_later(self.deadline - perf_counter(), self._give_up)
        except Exception as error:  # noqa: BLE001 - it is raised again for the request that causes it
            self.finish(error)

    def finish(self, outcome: Outcome) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._version.release()
        self._is_leased = False
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if count_values(outcome) > MANY_VALUES * len(self.parts):
                raise ModelpoolError("such replies are written off the event loop")
            answers = self._pool.batcher.collator.split(outcome, self.parts, self.inputs)
            replies = self._write_replies(answers)
        except Exception as error:  # noqa: BLE001 - it is raised again for the request that causes it
            self._split_up(error)
            return
        requests = [member[0] for member in self._members]
        name, version = self._version.name, self._version.version
        for request in requests:
            request.model, request.version = name, version
        if self._service.keeps_details:
            for index, request in enumerate(requests):
                request.loaded, request.job, request.outputs = self._version, self, answers[index]
                request.arrived, request.part = self._arrived, index
        if self._router:
            self._router.experiment.latencies["default"].append(self.ended_at - self.started_at)
        self._transport.respond_to_all(requests, replies)

    def _joined_body(self) -> bytes:
        """The first request's own lists are grown, and cut back again in case the batch is halved."""
        _, body, _, lists = self._members[0]
        lengths = [*map(len, lists)]
        for at, joined in enumerate(lists):
            for member in self._members[1:]:
                joined += member[3][at]
        try:
            return self._members[0][0].route[0].write_merged(body, sum(self.parts))
        finally:
            for joined, length in zip(lists, lengths, strict=True):
                del joined[length:]

    def _write_replies(self, answers: list[dict[str, Any]]) -> list[Reply]:
        call, version, method = self._call, self._version, self._method
        if not self.notes:
            return call.write_replies(version, method, answers, [member[1] for member in self._members])
        replies = []
        for member, answer, notes in zip(self._members, answers, self.notes["parts"], strict=True):
            call.notes = notes
            member[0].remarks = call.remarks()
            replies += call.write_replies(version, method, [answer], [member[1]])
        return replies

    def _give_up(self) -> None:
        self._pool.cancel(self)
        self.finish(DeadlineExceededError())

    def _split_up(self, error: Exception) -> None:
        """Halving finds a bad request in a few steps. Any other fault would only be met again."""
        members, half = self._members, len(self._members) // 2
        for member in members:
            member[0].arrived, member[0].remarks = self._arrived, {}
        is_one_requests_fault = isinstance(error, InvalidInputError)
        for part in (members[:half], members[half:]) if is_one_requests_fault else ([one] for one in members):
            _Batch(self._transport, self._service, self._version, self._pool, self._router, part).start()
