"""Which requests are traced, and the store of their traces."""

import random
from dataclasses import dataclass

import orjson

from modelpool.runtime.errors import NotFoundError, quote
from modelpool.runtime.tracing import Trace
from modelpool.service.schemas import TraceSummary


@dataclass(frozen=True)
class StoredTrace:
    """Kept as JSON, which is several times smaller than the objects, and has an exact size."""

    summary: TraceSummary
    text: bytes

    @classmethod
    def of(cls, trace: Trace) -> "StoredTrace":
        slowest = next((operator.operator_name for operator in trace.costliest(1)), None)
        counts = {"operator_count": len(trace.operators), "costliest_operator": slowest}
        summary = TraceSummary.model_validate({**vars(trace), "duration_us": trace.duration_us, **counts})
        return cls(summary, orjson.dumps(trace, option=orjson.OPT_UTC_Z))


class TraceStore:
    """Forgets the oldest first, and always keeps the newest. Only the event loop's thread calls it."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._traces: dict[str, StoredTrace] = {}
        self._bytes = 0

    def add(self, trace: StoredTrace) -> None:
        self._traces[trace.summary.id] = trace
        self._bytes += len(trace.text)
        while len(self._traces) > 1 and (len(self._traces) > self._max_count or self._bytes > self._max_bytes):
            self._bytes -= len(self._traces.pop(next(iter(self._traces))).text)

    def get(self, trace_id: str) -> bytes:
        if trace_id not in self._traces:
            raise NotFoundError(f"unknown trace {quote(trace_id)}; only the newest are kept (--max-traces)")
        return self._traces[trace_id].text

    def summaries(self, model: str) -> list[TraceSummary]:
        found = (trace.summary for trace in self._traces.values() if trace.summary.model == model)
        return sorted(found, key=lambda summary: summary.started_at, reverse=True)


class Sampler:
    """Picks a share of live requests, one at a time, since a trace can cost as much as a thousand small runs."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.busy = False

    def picks(self) -> bool:
        return not self.busy and random.random() < self.rate
