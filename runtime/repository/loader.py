"""Turns a version on disk into a running pool."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import LoadError, quote
from modelpool.runtime.pool.pool import Pool
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.pool.warmup import WarmModel, warm_up
from modelpool.runtime.repository.budget import MemoryBudget
from modelpool.runtime.repository.deployment import Deployment
from modelpool.runtime.repository.scanner import Snapshot
from modelpool.runtime.repository.tuned import apply_tuning

logger = logging.getLogger(__name__)


class Loader:
    """Loads one model at a time, off the event loop, since a load briefly needs a few times the model's memory."""

    def __init__(self, scheduler: Scheduler, budget: MemoryBudget, options: LoadOptions) -> None:
        self.scheduler = scheduler
        self.budget = budget
        self._options = options
        self._thread = ThreadPoolExecutor(1, "modelpool-load")

    async def load(self, snapshot: Snapshot, predecessor: Deployment | None, patience: float) -> Deployment:
        await self.budget.reserve(snapshot.size, patience)
        try:
            before = predecessor.pool.model if predecessor else None
            model = await asyncio.get_running_loop().run_in_executor(self._thread, self._warm_up, snapshot, before)
        except BaseException:
            self.budget.release(snapshot.size)
            raise
        return Deployment(snapshot, Pool(model, self.scheduler))

    async def unload(self, deployment: Deployment) -> None:
        try:
            await deployment.unload()
        finally:
            self.budget.release(deployment.snapshot.size)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.scheduler.close()

    def _warm_up(self, snapshot: Snapshot, predecessor: WarmModel | None) -> WarmModel:
        file = snapshot.file
        options, objection = apply_tuning(snapshot.options, file.path, self.scheduler.cpus)
        model = warm_up(file.path, file.example, options, self.scheduler.cpus, self._options)
        if objection:
            logger.warning("%s runs with the exact defaults, since %s", quote(file.name), objection)
        if options.tuned:
            model.tuning = f"not used, since {objection}" if objection else "in use"
        try:
            if not snapshot.is_current():
                raise LoadError(f"{file.path.name}: it changed while it was being loaded")
            if model.sample is None and predecessor is not None:
                model.try_sample_of(predecessor)
        except BaseException:
            model.program.close()
            raise
        return model
