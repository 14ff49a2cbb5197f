"""What the routes share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from modelpool.runtime.cache import Cache
from modelpool.runtime.cgroup import cpu_budget
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.repository import Repository
from modelpool.runtime.repository.shrinking import Shrinker
from modelpool.runtime.repository.sources import resolve
from modelpool.service.settings import Settings
from modelpool.service.traces import Sampler, TraceStore

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parent / "demo" / "digits.onnx"
_SECONDS_BETWEEN_SHRINK_CHECKS = 0.5


class Service:
    """The models and settings behind one app. Making it finds the sources; `start` loads them."""

    def __init__(self, sources: Sequence[str], settings: Settings) -> None:
        self.settings = settings
        cache = Cache(settings.cache_dir.expanduser(), settings.cache_size) if settings.cache_size else None
        loader = Loader(settings.cpus or cpu_budget(), LoadOptions(cache=cache, max_scratch=settings.max_scratch))
        resolved = [resolve(source) for source in sources or [str(DEMO)]]
        self.repository = Repository(resolved, settings, loader, settings.default_model)
        self.shrinker = Shrinker(settings.idle_shrink)
        self.traces = TraceStore(settings.max_traces, settings.max_trace_bytes)
        self.sampler = Sampler(settings.trace_sample)
        self.loading: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> asyncio.Task[None]:
        """Begin to load, in the background, so that health probes are answered meanwhile."""
        if self.loading is None:
            self.loading = asyncio.create_task(self.repository.start())
            self._tasks = [self.loading, asyncio.create_task(_repeat(self._shrink, _SECONDS_BETWEEN_SHRINK_CHECKS))]
        return self.loading

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.repository.close()

    async def _shrink(self) -> None:
        await self.shrinker.shrink_if_due(self.repository.deployments())


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Exception:
            logger.exception("a background task failed, and will run again")
