"""A pool for a handler whose calls overlap. They spend their time waiting, so they take no CPU of the budget."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.calls import GRACE, CallPool
from modelpool.runtime.core.job import EndedCall, Job
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.workers.call_stream import CallStream


class OverlapPool(CallPool):
    def __init__(self, *arguments: Any, most_calls: int) -> None:
        """`most_calls` is for each worker."""
        super().__init__(*arguments)
        self._most_calls, self._plan = most_calls, self.program.uncosted_plan()
        self._sent: dict[CallStream, set[Job]] = {predictor.stream_calls(): set() for predictor in self._idle}
        self._unwanted: set[Job] = set()
        self._hung: set[Job] = set()
        """Calls that didn't stop at their deadline. Their worker gets no more, and is replaced once the rest end."""

    def merge_limit(self, method: MethodSpec) -> int:
        return 0

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return self._plan

    def cancel(self, job: Job) -> None:
        """A call that has begun runs on until its deadline, when its worker cancels it."""
        super().cancel(job)
        for stream, jobs in self._sent.items():
            if job in jobs and job not in self._unwanted:
                self._unwanted.add(job)
                delay = job.deadline + GRACE - perf_counter()
                asyncio.get_running_loop().call_later(delay, self._note_hung, stream, job)

    def shrinker(self) -> Callable[[], None]:
        self.last_run = 0
        for stream in self._sent:
            stream.shrink()
        return lambda: None

    def close(self) -> None:
        for stream in self._sent:
            stream.close()
        super().close()

    def _wake(self) -> None:
        while (queue := self._queue if self._queue.jobs else self._spare).jobs:
            free = [one for one, jobs in self._sent.items() if len(jobs) < self._most_calls and not self._hung & jobs]
            if not free:
                return
            stream, job = min(free, key=lambda one: len(self._sent[one])), next(iter(queue.jobs))
            queue.discard(job)
            self._sent[stream].add(job)
            then = partial(_on_loop, asyncio.get_running_loop(), partial(self._end_call, stream, job))
            stream.send((job.method, job.inputs, job.outputs, job.deadline), then)

    def _end_call(self, stream: CallStream, job: Job, ended: EndedCall) -> None:
        self._sent[stream].remove(job)
        self.last_run = ended[2]
        if job in self._unwanted:
            self._unwanted.remove(job)
            self._hung.discard(job)
        else:
            self._finish(job, [ended])
        self._replace_if_hung(stream)
        self._wake()

    def _note_hung(self, stream: CallStream, job: Job) -> None:
        if job in self._sent[stream]:
            self._hung.add(job)
            self._replace_if_hung(stream)

    def _replace_if_hung(self, stream: CallStream) -> None:
        if self._sent[stream] and self._sent[stream] <= self._hung:
            asyncio.get_running_loop().run_in_executor(None, stream.replace_worker)


def _on_loop(loop: asyncio.AbstractEventLoop, end: Callable[[EndedCall], None], ended: EndedCall) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(end, ended)
