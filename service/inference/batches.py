"""Sorts the small requests that arrived in one turn of the event loop into batches."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import orjson

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.releases.router import Router
from modelpool.service.access.byte_budget import SMALL
from modelpool.service.dialects.merging import UNMERGEABLE, has_each_field_once
from modelpool.service.formats.json_reader import ParsedJson
from modelpool.service.inference.merged import Member, Request, Transport, infer_merged
from modelpool.service.inference.state import Service

LARGEST_MERGED = 16 * 1024
"""A larger body costs more to parse than it would save."""


def infer_all(service: Service, transport: Transport, requests: Sequence[Request]) -> None:
    groups: defaultdict[Hashable, list[Member]] = defaultdict(list)
    for request in requests:
        text, route, header = request.body, request.route, request.headers.get
        try:
            form, rows, lists, fields = route[0].parse_for_merging(body := orjson.loads(text))
            if text.count(b":") != fields and not has_each_field_once(text, body):
                raise ValueError
            formats = header(b"content-type"), header(b"accept"), header(b"inference-header-content-length")
            groups[route, form, request.query, formats].append((request, body, rows, lists))
        except UNMERGEABLE:
            transport.infer_alone(request)
    for group in groups.values():
        for members, most_rows in _by_version(service, group) if len(group) > 1 else [(group, 0)]:
            for batch in _batches(members, most_rows):
                infer_merged(service, transport, batch)


def _by_version(service: Service, members: list[Member]) -> list[tuple[list[Member], int]]:
    """The requests for each version, and the most rows that it takes in a merged job."""
    try:
        call = members[0][0].call_for(ParsedJson(members[0][1], True))
        call.read_options()
        model = service.repository.model(call.model)
        if (version := model.loaded(call.version)) is None or not call.can_be_merged():
            return [(members, 0)]
        method = call.choose(version)
    except ModelpoolError:
        return [(members, 0)]
    if (router := model.router_for(call.version, version)) is None:
        return [(members, version.servable.merge_limit(method))]
    sides = zip(_sides(router, members), (False, True), strict=True)
    return [(side, router.merge_limit(method, is_picked)) for side, is_picked in sides if side]


def _sides(router: Router, members: list[Member]) -> tuple[list[Member], list[Member]]:
    """Those that stay with the default, and those that are picked.

    A canary takes or leaves together all that have no routing key, so that they stay one batch.
    """
    sides: tuple[list[Member], list[Member]] = [], []
    is_canary = router.experiment.is_canary
    together = is_canary and router.picks(None)
    for member in members:
        key = member[0].headers.get(b"x-routing-key")
        member[0].is_picked = is_picked = together if is_canary and not key else router.picks(key)
        sides[is_picked].append(member)
    return sides


def _batches(members: list[Member], most_rows: int) -> Iterator[list[Member]]:
    start = rows = size = 0
    for at, member in enumerate(members):
        rows, size = rows + member[2], size + len(member[0].body)
        if at > start and (rows > most_rows or size > SMALL):
            yield members[start:at]
            start, rows, size = at, member[2], len(member[0].body)
    yield members[start:]
