"""What happened to one request."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from time import perf_counter
from typing import Any, TypeAlias

from modelpool.runtime.core.job import Job
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import Values

CALLER_LEFT = 499
_IDS = map((os.urandom(6).hex().encode() + b"-%x").__mod__, count(1))
_is_safe_id = re.compile(rb"[A-Za-z0-9_.:/+=@-]{1,128}").fullmatch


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
    is_picked: bool | None = None
    """For the canary or the shadow, if that has been decided."""
    arrived = 0.0
    """When its body was whole."""
    load_seconds = 0.0
    """How long it waited for its model to load."""
    trace_id: str | None = None
    span_trace_id = 0
    """OpenTelemetry's."""
    remarks: Mapping[str, Any] = {}
    may_be_sampled = False

    def __init__(self, verb: str, path: str, query: bytes, headers: dict[bytes, bytes], client: str | None) -> None:
        self.started, self.client = perf_counter(), client
        self.verb, self.path, self.query = verb, path, query
        self.headers = headers
        given = headers.get(b"x-request-id")
        self.id = given if given and _is_safe_id(given) else next(_IDS)

    def stages(self) -> list[tuple[str, float]]:
        """The seconds that each stage of an answered request took. Call it as the request ends."""
        run = self.job
        assert run is not None
        return [
            *([("load", self.load_seconds)] if self.load_seconds else []),
            ("decode", run.queued_at - self.arrived - self.load_seconds),
            ("queue", run.started_at - run.queued_at),
            ("run", run.ended_at - run.started_at),
            ("encode", perf_counter() - run.ended_at),
        ]

    def values(self) -> dict[str, Any] | None:
        """What an answered request asked, and what it got."""
        if (job := self.job) is None or self.loaded is None:
            return None
        method = self.loaded.info.methods[job.method]
        columns = {"columns": method.inputs[0].columns} if method.inputs and method.inputs[0].columns else {}
        return {
            "method": method.name,
            "options": dict(job.options),
            **columns,
            "inputs": job.inputs,
            "outputs": self.outputs,
        }


Observer: TypeAlias = Callable[[Sequence[Record]], None]
"""Called on the event loop with the requests that have just ended. It must be quick."""
