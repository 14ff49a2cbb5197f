"""What the routes share."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from time import perf_counter

from modelpool.runtime.cache import Cache
from modelpool.runtime.cgroup import cpu_budget
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import NotReadyError
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.repository.budget import MemoryBudget
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.repository import Repository
from modelpool.runtime.repository.shrinking import Shrinker
from modelpool.runtime.repository.sources import resolve
from modelpool.service.jobs import Jobs
from modelpool.service.keys import Keys, is_loopback
from modelpool.service.origins import Origins
from modelpool.service.request_stats import RequestStats
from modelpool.service.settings import Settings
from modelpool.service.traces import Sampler, TraceStore
from modelpool.service.uploads import Uploads

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parent / "demo" / "digits.onnx"
_SECONDS_BETWEEN_SHRINK_CHECKS = 0.5
_REST_FOR_EACH_SECOND_OF_WORK = 10  # so that polling thousands of models leaves the CPU to requests


class Service:
    """The models and settings behind one app. Making it finds the sources; `start` loads them."""

    def __init__(self, sources: Sequence[str], settings: Settings) -> None:
        self.settings = settings
        cache = Cache(settings.cache_dir.expanduser(), settings.cache_size) if settings.cache_size else None
        self.keys = Keys(settings)
        self.origins = Origins(settings.allow_origin, is_loopback(settings.host) and not self.keys.required)
        self.uploads = Uploads(settings.max_body, settings.max_queue_bytes, settings.upload_timeout)
        self.requests: defaultdict[str, RequestStats] = defaultdict(RequestStats)
        # One model may fill half of the room, so that it can't shut the others out.
        scheduler = Scheduler(settings.cpus or cpu_budget(), max_queue_bytes=settings.max_queue_bytes / 2)
        options = LoadOptions(cache=cache, max_scratch=settings.max_scratch, trust=settings.trust_models)
        loader = Loader(scheduler, MemoryBudget(settings.memory_budget), options)
        resolved = [resolve(source) for source in sources or [settings.default_source or str(DEMO)]]
        self.repository = Repository(resolved, settings, loader, settings.default_model)
        self.jobs = Jobs(self.repository, self.uploads, scheduler.cpus, settings.max_training_data)
        self.shrinker = Shrinker(settings.idle_shrink)
        self.traces = TraceStore(settings.max_traces, settings.max_trace_bytes)
        self.sampler = Sampler(settings.trace_sample)
        self.stopping = False
        self.loading: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> asyncio.Task[None]:
        """Begin to load, in the background, so that health probes are answered meanwhile."""
        if self.loading is None:
            self.loading = asyncio.create_task(self.repository.start())
            self._tasks = [self.loading, asyncio.create_task(_repeat(self._shrink, _SECONDS_BETWEEN_SHRINK_CHECKS))]
            if self.settings.poll_interval:
                self._tasks.append(asyncio.create_task(_repeat(self.repository.poll, self.settings.poll_interval)))
        return self.loading

    def check_ready(self) -> None:
        if self.stopping:
            raise NotReadyError("the server is shutting down")
        self.repository.check_ready(self.settings.strict_readiness)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.jobs.stop()
        await self.repository.close()

    async def _shrink(self) -> None:
        await self.shrinker.shrink_if_due(self.repository.deployments())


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
