"""What happened to one request."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any, Protocol, TypeAlias

from modelpool.runtime.job import Job
from modelpool.runtime.servable import Servable

CALLER_LEFT = 499


class RequestLine(Protocol):
    verb: str
    path: str
    headers: dict[bytes, bytes]


class Record:
    """A transport makes it, `infer` fills it in, and observers read it at the end. Times are `perf_counter()`'s."""

    id: bytes
    head: RequestLine
    client: str | None
    started: float
    status = CALLER_LEFT
    is_inference = False
    held_bytes = 0
    """Its share of the Room."""

    model = version = ""
    """The served model that it reached: never the request's own text."""
    servable: Servable | None = None
    job: Job | None = None
    arrived = 0.0
    """When its body was whole."""
    load_seconds = 0.0
    """How long it waited for its model to load."""
    trace_id: str | None = None
    remarks: Mapping[str, Any] = {}
    may_be_sampled = False

    def stages(self) -> list[tuple[str, float]]:
        """The seconds that each stage of an answered request took. Call it as the request ends."""
        assert self.job is not None
        job = self.job
        return [
            *([("load", self.load_seconds)] if self.load_seconds else []),
            ("decode", job.queued_at - self.arrived - self.load_seconds),
            ("queue", job.started_at - job.queued_at),
            ("run", job.ended_at - job.started_at),
            ("encode", perf_counter() - job.ended_at),
        ]


Observer: TypeAlias = Callable[[Sequence[Record]], None]
"""Called on the event loop with the requests that have just ended. It must be quick."""
