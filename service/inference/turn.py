"""Gathers the small requests that arrive in one turn of the event loop, and sorts them into batches."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.releases.router import Router
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.merging import UNMERGEABLE
from modelpool.service.inference.infer import SESSION_HEADER
from modelpool.service.inference.merged import Request, Transport, call_for, infer_merged
from modelpool.service.inference.state import Service

_LARGEST_MERGED = 16 * 1024
"""A larger body costs more to parse than it would save."""
_ENOUGH = 32


class Turn:
    def __init__(self, service: Service, transport: Transport, patience: int = 0) -> None:
        """`patience` is how many more looks at the sockets may find nothing before the turn ends."""
        self._service, self._transport, self._patience = service, transport, patience
        self._requests: list[Request] = []
        self._is_due = False
        self._expects_company = False
        """Whether the last turn brought several requests. If not, a request need not wait for others."""

    def add(self, request: Request) -> None:
        if (
            (self._is_due or self._expects_company)
            and len(request.body) <= _LARGEST_MERGED
            and SESSION_HEADER not in request.headers
        ):
            self._requests.append(request)
        else:
            self._transport.infer_alone(request)
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._end, len(self._requests), self._patience)

    def _end(self, seen: int, patience: int) -> None:
        """While each look at the sockets brings more, it looks again: a batch costs as much as ten of its requests."""
        count = len(self._requests)
        if count < _ENOUGH and (count > seen or patience):
            asyncio.get_running_loop().call_soon(self._end, count, self._patience if count > seen else patience - 1)
            return
        requests, self._requests, self._is_due = self._requests, [], False
        self._expects_company = len(requests) > self._expects_company
        if len(requests) == 1:
            self._transport.infer_alone(requests.pop())
        for group in self._by_form(requests):
            for side, most_rows in self._by_version(group) if len(group) > 1 else [(group, 0)]:
                for batch in _batches(side, most_rows):
                    infer_merged(self._service, self._transport, batch)

    def _by_form(self, requests: list[Request]) -> Iterable[list[Request]]:
        groups: defaultdict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            route, header = request.route, request.headers.get
            try:
                request.parsed = parsed = route[0].parse_for_merging(request.body)
                formats = header(b"content-type"), header(b"accept"), header(b"inference-header-content-length")
                groups[route, parsed[0], request.query, formats].append(request)
            except UNMERGEABLE:
                self._transport.infer_alone(request)
        return groups.values()

    def _by_version(self, requests: list[Request]) -> list[tuple[list[Request], int]]:
        """The requests for each version, and the most rows that it takes in a merged job."""
        try:
            (call := call_for(requests[:1])).read_options()
            model = self._service.repository.model(call.model)
            if (version := model.loaded(call.version)) is None or not call.can_be_merged():
                return [(requests, 0)]
            method = call.choose(version)
        except ModelpoolError:
            return [(requests, 0)]
        if (router := model.router_for(call.version, version)) is None:
            return [(requests, version.servable.merge_limit(method))]
        sides = zip(_sides(router, requests), (False, True), strict=True)
        return [(side, router.merge_limit(method, is_picked)) for side, is_picked in sides if side]


def _sides(router: Router, requests: list[Request]) -> tuple[list[Request], list[Request]]:
    """Those that stay with the default, and those that are picked.

    A canary takes or leaves together all that have no routing key, so that they stay one batch.
    """
    sides: tuple[list[Request], list[Request]] = [], []
    is_canary = router.experiment.is_canary
    together = is_canary and router.picks(None)
    for request in requests:
        key = request.headers.get(b"x-routing-key")
        request.is_picked = is_picked = together if is_canary and not key else router.picks(key)
        sides[is_picked].append(request)
    return sides


def _batches(requests: list[Request], most_rows: int) -> Iterator[list[Request]]:
    start = rows = size = 0
    for at, request in enumerate(requests):
        rows, size = rows + request.parsed[1], size + len(request.body)
        if at > start and (rows > most_rows or size > SMALL):
            yield requests[start:at]
            start, rows, size = at, request.parsed[1], len(request.body)
    yield requests[start:]
