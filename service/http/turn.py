"""Gathers the small requests that arrive in one turn of the event loop, so that those that are alike go on as one."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable

from modelpool.service.codecs.alike import outline
from modelpool.service.http.direct import Direct, respond_to_all
from modelpool.service.http.gateway import Gateway


class Turn:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._requests: list[Direct] = []
        self._is_due = False
        self._expects_company = False
        """Whether the last turn brought several requests. If not, a request need not wait for others."""

    def add(self, request: Direct) -> None:
        if self._is_due or self._expects_company:
            self._requests.append(request)
        else:
            request.go_alone()
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._end)

    def _end(self) -> None:
        requests, self._requests, self._is_due = self._requests, [], False
        self._expects_company = len(requests) > self._expects_company
        kinds: dict[Hashable, int] = {}
        kind_of = {head: kinds.setdefault(head.likeness(), len(kinds)) for head in {one.head for one in requests}}
        groups: defaultdict[Hashable, list[tuple[Direct, list[bytes]]]] = defaultdict(list)
        for request in requests:
            rest, arrays = outline(request.body)
            groups[kind_of[request.head], rest].append((request, arrays))
        for group in groups.values():
            members, numbers = zip(*group, strict=True)
            if len(members) > 1:
                for headers, bodies in self._gateway.infer_alike(
                    members, members[0].head.route, members[0].body, numbers
                ):
                    answered, members = members[: len(bodies)], members[len(bodies) :]
                    respond_to_all(answered, headers, bodies)
            for request in members:
                request.go_alone()
