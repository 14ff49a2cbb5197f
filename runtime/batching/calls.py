"""A handler's worker processes, and the calls that wait for them."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, cast

from modelpool.runtime.batching.scheduler import Scheduler, Work
from modelpool.runtime.core.errors import DeadlineExceededError, EngineError, LoadError, ModelpoolError, quote
from modelpool.runtime.core.job import Job
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.engines.python.protocol import HandlerFailedError, Outline
from modelpool.runtime.sources.handler_code import own_modules
from modelpool.runtime.system.cache import Cache
from modelpool.runtime.workers.channel import shared_memory
from modelpool.runtime.workers.journal import Journal
from modelpool.runtime.workers.pool import LONGEST_START, WorkerPool
from modelpool.runtime.workers.private_copy import PrivateCopy
from modelpool.runtime.workers.worker import Worker

logger = logging.getLogger(__name__)

_GRACE = 1  # for a call that nobody wants any more, since a worker takes longer than that to replace
_SECONDS_IN_A_MESSAGE, _MOST_IN_A_MESSAGE = 0.01, 64


class _HandlerWorker(Worker):
    def __init__(self, threads: int) -> None:
        self.journal = Journal(shared_memory())
        super().__init__(threads, also_sharing=[self.journal.descriptor])


class HandlerWorkers:
    """A JobRunner, whose jobs' methods are the handler's functions. Making it and closing it block."""

    def __init__(
        self,
        name: str,
        path: Path,
        methods: Sequence[MethodSpec],
        scheduler: Scheduler,
        clones: int,
        threads: int,
        cache: Cache | None,
    ) -> None:
        self.clones, self.threads, self.usage = clones, threads, 0.0
        self.last_run: float | None = None
        self._name, self._scheduler = name, scheduler
        self._copy = PrivateCopy(path, path.suffix, cache, own_modules(path)[1:])
        self._start = start = partial(self._start_worker, path.absolute().parent, methods)
        first = start(lambda: False)
        self.outline: Outline = first.call("outline")
        self._workers, self._size = WorkerPool(first, start), 1
        self._waiting: dict[Job, None] = {}  # an ordered set
        self._running: dict[Job, _Message] = {}
        self._busy = 0
        self._slow: set[_Message] = set()
        self._usual_seconds = _SECONDS_IN_A_MESSAGE

    def restart(self) -> None:
        """Forgets all that calls have left in the handler's variables. It blocks, and no call may be under way."""
        self._workers.resize(0)
        self._workers, self._size = WorkerPool(self._start(lambda: False), self._start), 1

    def submit(self, job: Job) -> None:
        job.queued_at = perf_counter()
        if not self._waiting:  # at the turn's end, so that its other calls go in the same message
            asyncio.get_running_loop().call_soon(self._scheduler.wake, self)
        self._waiting[job] = None

    def cancel(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if message := self._running.pop(job, None):
            message.unwanted_since[job] = monotonic()

    def has_only_spare_work(self) -> bool:
        return all(job.spare for job in self._waiting)

    def cpus_wanted(self) -> int:
        """Another worker is worth its cost only once a whole message is waiting, or a call has turned out slow."""
        is_worth_it = not self._busy or len(self._waiting) >= self._fill() or len(self._slow) == self._busy
        return self.threads if self._waiting and is_worth_it and self._busy < self.clones else 0

    def _fill(self) -> int:
        return min(math.ceil(_SECONDS_IN_A_MESSAGE / self._usual_seconds), _MOST_IN_A_MESSAGE)

    def start(self) -> Work:
        """Quick calls go to a worker together, since the way there costs more than they do."""
        message = _Message([*islice(self._waiting, self._fill())])
        for job in message.jobs:
            del self._waiting[job]
            self._running[job] = message
        self._busy += 1
        if self._busy > self._size:
            self._size = self._busy
            self._workers.resize(self._size)
        return Work(partial(self._send, message, asyncio.get_running_loop()), partial(self._end, message))

    def shrinker(self) -> Callable[[], None]:
        self._size, self.last_run = max(1, self._busy), None

        def release() -> None:
            self._workers.resize(self._size)
            self._workers.free_memory("shrink")

        return release

    def close(self) -> None:
        self._workers.resize(0)
        self._copy.close()

    def _start_worker(self, home: Path, methods: Sequence[MethodSpec], unwanted: Callable[[], bool]) -> Worker:
        worker, deadline = _HandlerWorker(self.threads), monotonic() + LONGEST_START
        try:
            arguments = self._copy.path, home, methods, worker.journal.descriptor
            worker.call(
                "modelpool.runtime.engines.python.engine:HostedHandler",
                *arguments,
                give_up=lambda: unwanted() or monotonic() > deadline,
            )
        except BaseException as error:
            self._log_output(worker)
            worker.close()
            if isinstance(error, EngineError | DeadlineExceededError):
                raise LoadError(f"{self._copy.path.name}: while it was being loaded, {error}") from error
            raise
        self._log_output(worker)
        return worker

    def _send(self, message: "_Message", loop: asyncio.AbstractEventLoop) -> None:
        """On a thread of the CPU budget."""

        def is_given_up() -> bool:
            """Called only while a call is slow. The others then get their answers, or go to another worker."""
            journal.ask_to_stop()
            message.outcomes += journal.read()
            message.most_run = min(message.most_run, len(message.outcomes) + 1)
            loop.call_soon_threadsafe(self._note_slow, message)
            return message.is_unwanted(message.jobs[len(message.outcomes) : message.most_run], _GRACE)

        try:
            with self._workers.borrow(lambda: message.is_unwanted(message.jobs, 0)) as worker:
                (journal := cast(_HandlerWorker, worker).journal).clear()
                try:
                    worker.call("run", [(job.method, job.inputs) for job in message.jobs], give_up=is_given_up)
                finally:
                    message.outcomes += journal.read()
                    self._log_output(worker)
        except Exception as error:  # noqa: BLE001 - it belongs to the call that was running
            is_ours = isinstance(error, ModelpoolError) and not isinstance(error, EngineError)
            failure = error if is_ours else HandlerFailedError(f"in the handler of {quote(self._name)}, {error}")
            message.outcomes.append((perf_counter(), failure, perf_counter()))
        message.most_run = len(message.outcomes)

    def _note_slow(self, message: "_Message") -> None:
        self._slow.add(message)
        self._hand_out(message)

    def _end(self, message: "_Message") -> None:
        self._slow.discard(message)
        self._busy, self.last_run = self._busy - 1, perf_counter()
        seconds = sum(ended - started for started, _, ended in message.outcomes) / len(message.outcomes)
        self._usual_seconds += (max(seconds, 1e-6) - self._usual_seconds) / 4
        self._hand_out(message)

    def _hand_out(self, message: "_Message") -> None:
        own = [job for job in message.jobs[message.most_run :] if self._running.get(job) is message]
        for job in own:
            del self._running[job]
        if own:
            self._waiting = dict.fromkeys(own) | self._waiting
        for job, (started, outcome, ended) in zip(message.jobs, message.outcomes[:], strict=False):
            if self._running.get(job) is message:
                del self._running[job]
                job.started_at, job.ended_at = started, ended
                job.finish(outcome)
        self._scheduler.wake(self)

    def _log_output(self, worker: Worker) -> None:
        if text := worker.output().strip():
            logger.info("the handler of %s printed: %s", quote(self._name), text)


class _Message:
    """Calls on their way through one worker. Its thread only adds to `outcomes` and lowers `most_run`."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.outcomes: list[tuple[float, Any, float]] = []
        self.most_run = len(jobs)
        self.unwanted_since: dict[Job, float] = {}

    def is_unwanted(self, jobs: Sequence[Job], grace: float) -> bool:
        return bool(jobs) and all(monotonic() > self.unwanted_since.get(job, math.inf) + grace for job in jobs)
