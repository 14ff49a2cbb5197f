"""What every transport shares."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from time import perf_counter

from modelpool.runtime.cgroup import cpu_budget
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import NotReadyError
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.repository.budget import MemoryBudget
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.releases import Releases
from modelpool.runtime.repository.repository import Repository
from modelpool.runtime.repository.shrinking import Shrinker
from modelpool.runtime.repository.sources import resolve
from modelpool.service.observers.logs import log_access
from modelpool.service.observers.metrics import Metrics
from modelpool.service.observers.sampler import Sampler
from modelpool.service.observers.traces import TraceStore
from modelpool.service.record import Observer
from modelpool.service.room import Room
from modelpool.service.settings import Settings, cache_of
from modelpool.service.training.jobs import Jobs

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parent / "demo" / "digits.onnx"
_SECONDS_BETWEEN_SHRINK_CHECKS = 0.5
_REST_FOR_EACH_SECOND_OF_WORK = 10  # so that polling thousands of models leaves the CPU to requests


class Service:
    """The models and settings behind one server. Making it finds the sources; `start` loads them."""

    def __init__(self, sources: Sequence[str], settings: Settings) -> None:
        self.settings = settings
        self.room = Room(settings.max_body, settings.max_queue_bytes)
        # One model may fill half of the room, so that it can't shut the others out.
        self.scheduler = Scheduler(settings.cpus or cpu_budget(), max_queue_bytes=settings.max_queue_bytes / 2)
        cache = cache_of(settings)
        loader = Loader(
            self.scheduler, LoadOptions(cache=cache, max_scratch=settings.max_scratch, trust=settings.trust_models)
        )
        resolved = [
            resolve(source, settings.cache_dir.expanduser())
            for source in sources or [settings.default_source or str(DEMO)]
        ]
        budget = MemoryBudget(settings.memory_budget)
        self.repository = Repository(resolved, settings, loader, budget, settings.default_model)
        self.releases = Releases(self.repository)
        self.jobs = Jobs(self.releases, self.scheduler.cpus, settings.max_training_data)
        self.shrinker = Shrinker(settings.idle_shrink)
        self.metrics = Metrics(self.repository, self.shrinker, self.room)
        self.traces = TraceStore(self.scheduler, settings.max_traces, settings.max_trace_bytes)
        self.observers: list[Observer] = [self.metrics.observe, self.traces.observe]
        if settings.trace_sample:
            self.observers.append(Sampler(settings.trace_sample, self.traces).observe)
        if settings.access_log:
            self.observers.append(log_access)
        self.stopping = self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, strict: bool = False) -> asyncio.Task[None] | None:
        """Begins to load, in the background, so that health probes are answered meanwhile. Returns that task.

        It does nothing if it has begun on this event loop. A test client may make a new loop for each request.
        """
        if self._loop is (loop := asyncio.get_running_loop()):
            return None
        self._loop, loading = loop, asyncio.create_task(self.repository.start(strict))
        self._tasks = [loading, asyncio.create_task(_repeat(self._shrink, _SECONDS_BETWEEN_SHRINK_CHECKS))]
        if self.settings.poll_interval:
            self._tasks.append(asyncio.create_task(_repeat(self.repository.poll, self.settings.poll_interval)))
        return loading

    def check_ready(self) -> None:
        if self.stopping:
            raise NotReadyError("the server is shutting down")
        self.repository.check_ready(self.settings.strict_readiness)

    async def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()
        await self.jobs.stop()
        await self.repository.close()
        self.scheduler.close()

    async def _shrink(self) -> None:
        await self.shrinker.shrink_if_due(self.repository.servables)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    taken = 0.0
    while True:
        await asyncio.sleep(max(seconds, taken * _REST_FOR_EACH_SECOND_OF_WORK))
        started = perf_counter()
        try:
            await chore()
        except Exception:
            logger.exception("a background task failed, and will run again")
        taken = min(perf_counter() - started, 1)
