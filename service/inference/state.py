"""What every transport shares."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import NotReadyError, missing_extra
from modelpool.runtime.library.export import check_before_export
from modelpool.runtime.lifecycle.budget import MemoryBudget
from modelpool.runtime.lifecycle.loader import Loader
from modelpool.runtime.lifecycle.releasing import Releases
from modelpool.runtime.lifecycle.repository import Repository
from modelpool.runtime.lifecycle.shrinking import Shrinker
from modelpool.runtime.sources.source import resolve
from modelpool.runtime.system.cgroup import cpu_budget
from modelpool.service.access.byte_budget import ByteBudget
from modelpool.service.access.keys import Keys
from modelpool.service.errors import status_of
from modelpool.service.observers.logs import ids_of, log_access
from modelpool.service.observers.metrics import Metrics
from modelpool.service.observers.otel_variables import exporter_names
from modelpool.service.observers.payloads import PayloadLog
from modelpool.service.observers.record import Observer, Record
from modelpool.service.observers.sampler import Sampler
from modelpool.service.observers.traces import TraceStore
from modelpool.service.settings import Settings, load_options
from modelpool.service.training.jobs import Jobs

if TYPE_CHECKING:
    from modelpool.service.observers.spans import Spans

logger = logging.getLogger(__name__)

DEMO = Path(__file__).parents[1] / "demo" / "digits.onnx"
_SECONDS_BETWEEN_SHRINK_CHECKS = 0.5
_LONGEST_FLUSH = 1
_REST_FOR_EACH_SECOND_OF_WORK = 10  # so that polling thousands of models leaves the CPU to requests


class Service:
    """The models and settings behind one server. Making it finds the sources; `start` loads them."""

    def __init__(self, sources: Sequence[str], settings: Settings) -> None:
        self.settings, self.keys = settings, Keys(settings)
        self.byte_budget = ByteBudget(settings.max_body, settings.max_queue_bytes)
        # One model may fill half of the byte budget, so that it can't shut the others out.
        self.scheduler = Scheduler(settings.cpus or cpu_budget(), max_queue_bytes=settings.max_queue_bytes / 2)
        loader = Loader(self.scheduler, load_options(settings))
        resolved = [
            resolve(source, settings.cache_dir.expanduser(), check_before_export)
            for source in sources or [settings.default_source or str(DEMO)]
        ]
        budget = MemoryBudget(settings.memory_budget)
        self.repository = Repository(resolved, settings, loader, budget, settings.default_model)
        self.releases = Releases(self.repository)
        homes = {
            one.home: one.name for model in self.repository.models.values() for one in model.listing.versions.values()
        }
        self.jobs = Jobs(self.releases, self.scheduler.cpus, settings.max_training_data, homes)
        self.shrinker = Shrinker(settings.idle_shrink)
        self.before_closing: list[Callable[[], Awaitable[object]]] = []
        self._spans, self._payloads = _open_spans(self.scheduler), None
        if settings.payload_log:
            self._payloads = PayloadLog(
                settings.payload_log.expanduser(), settings.payload_sample, settings.payload_log_size
            )
        self.keeps_details = bool(self._spans or self._payloads)
        self.metrics = Metrics(self.repository, self.shrinker, self.byte_budget, self._payloads)
        self.traces = TraceStore(self.scheduler, settings.max_traces, settings.max_trace_bytes)
        self.observers: list[Observer] = [self.metrics.observe, self.traces.observe]
        self.observers += [one.observe for one in (self._spans, self._payloads) if one]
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
            self._tasks.append(asyncio.create_task(_repeat(self.repository.rescan, self.settings.poll_interval)))
        return loading

    def observe(self, records: Sequence[Record]) -> None:
        for observe in self.observers:
            observe(records)

    def explain(self, record: Record, error: Exception) -> tuple[int, str, str]:
        """The status, the code and the message for a caller. A fault of the server's goes to the log."""
        (status, code), message = status_of(error) or (500, "internal"), str(error)
        if status == 500:
            if self._spans:
                self._spans.identify(record)
            logger.error("a request failed", exc_info=error, extra=ids_of(record))
        if status_of(error) is None:
            message = f"an internal error; the server's log has it under the request id {record.id.decode()}"
        return status, code, message

    def check_ready(self) -> None:
        if self.stopping:
            raise NotReadyError("the server is shutting down")
        self.repository.check_ready(self.settings.strict_readiness)

    async def close(self) -> None:
        self.closed = True
        for task in self._tasks:
            task.cancel()
        for finish in self.before_closing:
            await finish()
        if self._payloads:
            self._payloads.close()
        if self._spans:
            (flushing := threading.Thread(target=self._spans.flush, daemon=True)).start()
            await asyncio.to_thread(flushing.join, _LONGEST_FLUSH)  # a collector that is away would hold it up
        await self.jobs.close()
        await self.repository.close()
        self.scheduler.close()

    async def _shrink(self) -> None:
        await self.shrinker.shrink_if_due(self.repository.servables)


def _open_spans(scheduler: Scheduler) -> "Spans | None":
    """A platform may set OpenTelemetry's variables in every container, so none of them stops the server."""
    if not (exporters := exporter_names()):
        return None
    try:
        from modelpool.service.observers.spans import Spans

        return Spans(scheduler, exporters)
    except ImportError:
        logger.warning("no spans are exported, since that %s", missing_extra("otel"))
    except Exception as error:  # noqa: BLE001 - the SDK's own, for a value that it can't read
        logger.warning("no spans are exported, since an OTEL_ variable is wrong: %s", error)
    return None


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
