"""Traces a share of live requests, after they have been answered, and only on a model that has nothing else to do."""

import random
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from time import perf_counter

from modelpool.runtime.core.errors import HandlerFailedError, ModelpoolError
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.servable import ServableHandle, run_job
from modelpool.runtime.core.tracing import new_trace_id
from modelpool.runtime.core.values import size_of
from modelpool.service.observers.record import Record
from modelpool.service.observers.traces import TraceStore

_MOST_WAITING, _MOST_BYTES_WAITING = 8, 16 * 2**20


class Sampler:
    def __init__(self, rate: float, store: TraceStore) -> None:
        self._rate, self._store = rate, store
        self._waiting: dict[AwaitedJob, int] = {}

    def observe(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.may_be_sampled and record.job and record.loaded and random.random() < self._rate:
                self._pick(record, record.job, record.loaded)

    def _pick(self, record: Record, job: Job, loaded: ServableHandle) -> None:
        if len(self._waiting) < _MOST_WAITING and sum(self._waiting.values()) < _MOST_BYTES_WAITING:
            again = AwaitedJob(job.method, job.inputs, job.outputs, perf_counter() + loaded.limits.timeout)
            again.traced = again.spare = True
            again.options = job.options
            self._waiting[again] = job.size or size_of(job.inputs)
            self._store.expect(self._trace(loaded.lease(), again, record.stages(), datetime.now(UTC)))

    async def _trace(
        self, loaded: ServableHandle, job: AwaitedJob, stages: Sequence[tuple[str, float]], ended: datetime
    ) -> None:
        try:
            with suppress(ModelpoolError, HandlerFailedError):  # nobody asked for this trace
                await run_job(loaded.servable, job)
                await self._store.add(new_trace_id(), loaded, job, stages, ended)
        finally:
            loaded.release()
            del self._waiting[job]
