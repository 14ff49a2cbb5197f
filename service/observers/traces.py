"""The store of traces."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import orjson

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import NotFoundError, quote
from modelpool.runtime.core.job import Job
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.tracing import Trace, assemble
from modelpool.service.formats.schemas import TraceSummary
from modelpool.service.observers.record import Record

_LONGEST_WAIT_FOR_A_LIST = 0.5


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

    def __init__(self, scheduler: Scheduler, max_count: int, max_bytes: int) -> None:
        self._scheduler = scheduler
        self._max_count = max_count
        self._max_bytes = max_bytes
        self._traces: dict[str, StoredTrace] = {}
        self._bytes = 0
        self._expected: dict[asyncio.Task[None], str | None] = {}

    def observe(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.trace_id and record.job and record.loaded:
                adding = self.add(record.trace_id, record.loaded, record.job, record.stages(), datetime.now(UTC))
                self.expect(adding, record.trace_id)

    def expect(self, adding: Coroutine[None, None, None], trace_id: str | None = None) -> None:
        """A trace is put together after its reply has gone, so readers wait for it."""
        self._expected[task := asyncio.create_task(adding)] = trace_id
        task.add_done_callback(self._expected.pop)

    async def add(
        self, trace_id: str, loaded: ServableHandle, job: Job, stages: Sequence[tuple[str, float]], ended: datetime
    ) -> None:
        assert job.profile is not None
        facts = trace_id, (loaded.name, loaded.version, job.method), stages, job.profile, ended
        self._traces[trace_id] = trace = await self._scheduler.compute(lambda: StoredTrace.of(assemble(*facts)))
        self._bytes += len(trace.text)
        while len(self._traces) > 1 and (len(self._traces) > self._max_count or self._bytes > self._max_bytes):
            self._bytes -= len(self._traces.pop(next(iter(self._traces))).text)

    async def get(self, trace_id: str) -> bytes:
        if adding := [task for task, its_id in self._expected.items() if its_id == trace_id]:
            await asyncio.wait(adding)
        if trace_id not in self._traces:
            raise NotFoundError(f"unknown trace {quote(trace_id)}; only the newest are kept (--max-traces)")
        return self._traces[trace_id].text

    async def summaries(self, model: str) -> list[TraceSummary]:
        if self._expected:
            await asyncio.wait(list(self._expected), timeout=_LONGEST_WAIT_FOR_A_LIST)
        found = (trace.summary for trace in self._traces.values() if trace.summary.model == model)
        return sorted(found, key=lambda summary: summary.started_at, reverse=True)
