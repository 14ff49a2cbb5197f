"""Groups the small requests that arrive in one turn of the event loop and differ only in their numbers."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

from modelpool.service.dialects.outlines import outline
from modelpool.service.inference.alike import Alike
from modelpool.service.transports.http.direct import Direct, respond_to_all
from modelpool.service.transports.http.gateway import Gateway

_LARGEST_ALIKE = 16 * 1024
_MOST_KINDS_KEPT = 128


class Turn:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._is_sampling = bool(gateway.service.settings.trace_sample)
        self._requests: list[Direct] = []
        self._kinds: dict[Hashable, Alike | None] = {}
        """None for a kind that has been seen only once."""
        self._is_due = False
        self._expects_more = False
        """Whether the last turn brought several requests. If not, a request need not wait for others."""

    def add(self, request: Direct) -> None:
        if len(request.body) > _LARGEST_ALIKE:
            request.infer_alone()
        elif self._is_due or self._expects_more:
            self._requests.append(request)
        else:
            rest, arrays = outline(request.body)
            self._answer((request.head.likeness, rest), [request], [arrays])
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._end)

    def _end(self) -> None:
        requests, self._requests, self._is_due = self._requests, [], False
        self._expects_more = len(requests) > self._expects_more
        groups: defaultdict[Hashable, list[tuple[Direct, list[bytes]]]] = defaultdict(list)
        for request in requests:
            rest, arrays = outline(request.body)
            groups[request.head.likeness, rest].append((request, arrays))
        for kind, group in groups.items():
            self._answer(kind, *zip(*group, strict=True))

    def _answer(self, kind: Hashable, requests: Sequence[Direct], numbers: Sequence[list[bytes]]) -> None:
        first = requests[0]
        if len(self._kinds) > _MOST_KINDS_KEPT:
            self._kinds.clear()
        # Only a request that goes by itself leaves the job that a sample is made from.
        if len(requests) == 1 and (kind not in self._kinds or self._is_sampling):
            self._kinds.setdefault(kind)
        elif not first.head.has_origin:
            try:
                self._gateway.admit(first)
                if (alike := self._kinds.get(kind)) is None:
                    (dialect, target), head = first.head.route, first.head
                    make_call = partial(dialect, target, head.query, head.headers, first.body)
                    alike = self._kinds[kind] = Alike(self._gateway.service, make_call)
                for headers, bodies in alike.infer(requests, numbers):
                    answered, requests = requests[: len(bodies)], requests[len(bodies) :]
                    respond_to_all(answered, headers, bodies)
            except Exception:  # noqa: BLE001 - it is raised again for the requests that cause it
                self._kinds[kind] = None  # what was kept may have come from one of those
        for request in requests:
            request.infer_alone()
