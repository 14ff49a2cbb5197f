"""What happened to one request."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from modelpool.runtime.core.job import Job
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values

CALLER_LEFT = 499
_IDS = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))
_SAFE_ID = re.compile(rb"[\w.:/+=@-]{1,128}")


class Head:
    """A request's line and headers. Requests that repeat them may share one, so it never changes."""

    def __init__(self, verb: str, path: str, query: bytes, headers: dict[bytes, bytes]) -> None:
        self.verb, self.path, self.query, self.headers = verb, path, query, headers
        given = headers.get(b"x-request-id")
        self.given_id = given if given and _SAFE_ID.fullmatch(given) else None


class Group(NamedTuple):
    """Requests that were answered as one, with their stacked values."""

    method: MethodSpec
    inputs: Values
    outputs: Values
    size: int
    started_at: float
    ended_at: float


class Record:
    """A transport makes it, `infer` fills it in, and observers read it at the end. Times are `perf_counter()`'s."""

    status = CALLER_LEFT
    is_inference = False
    held_bytes = 0
    """Its share of the ByteBudget."""

    model = version = ""
    """The served model that it reached: never the request's own text."""
    loaded: ServableHandle | None = None
    job: Job | None = None
    outputs: Values | None = None
    place: tuple[Group, int] | None = None
    """In place of a job, if an observer needs such details."""
    arrived = 0.0
    """When its body was whole."""
    load_seconds = 0.0
    """How long it waited for its model to load."""
    trace_id: str | None = None
    span_trace_id = 0
    """OpenTelemetry's."""
    remarks: Mapping[str, Any] = {}
    may_be_sampled = False

    def __init__(self, head: Head, client: str | None) -> None:
        self.started, self.head, self.client = perf_counter(), head, client
        self.id = head.given_id or next(_IDS)

    def stages(self) -> list[tuple[str, float]]:
        """The seconds that each stage of an answered request took. Call it as the request ends."""
        run = self.job or (self.place and self.place[0])
        assert run is not None
        queued_at = self.job.queued_at if self.job else run.started_at
        return [
            *([("load", self.load_seconds)] if self.load_seconds else []),
            ("decode", queued_at - self.arrived - self.load_seconds),
            ("queue", run.started_at - queued_at),
            ("run", run.ended_at - run.started_at),
            ("encode", perf_counter() - run.ended_at),
        ]

    def values(self) -> dict[str, Any] | None:
        """What an answered request asked, and what it got."""
        if (job := self.job) and self.loaded:
            return _values(self.loaded.info.methods[job.method], job.options, job.inputs, self.outputs)
        if self.place is None:
            return None
        group, index = self.place
        inputs, outputs = (
            {name: one[(rows := len(one) // group.size) * index :][:rows] for name, one in stacked.items()}
            for stacked in (group.inputs, group.outputs)
        )
        return _values(group.method, {}, inputs, outputs)


def _values(method: MethodSpec, options: Mapping[str, Any], inputs: Values, outputs: Values | None) -> dict[str, Any]:
    columns = {"columns": method.inputs[0].columns} if method.inputs and method.inputs[0].columns else {}
    return {"method": method.name, "options": dict(options), **columns, "inputs": inputs, "outputs": outputs}


Observer: TypeAlias = Callable[[Sequence[Record]], None]
"""Called on the event loop with the requests that have just ended. It must be quick."""
