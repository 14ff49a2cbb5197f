"""Turns a version on disk into a running pool."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.pool.pool import Pool
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.pool.warmup import WarmModel, warm_up
from modelpool.runtime.repository.budget import MemoryBudget
from modelpool.runtime.repository.deployment import Deployment
from modelpool.runtime.repository.scanner import Snapshot
from modelpool.runtime.repository.succession import changed_inputs, check_successor
from modelpool.runtime.repository.tuned import apply_tuning

logger = logging.getLogger(__name__)


class Loader:
    """Loads one model at a time, off the event loop, since a load briefly needs a few times the model's memory."""

    def __init__(self, scheduler: Scheduler, budget: MemoryBudget, options: LoadOptions) -> None:
        self.scheduler = scheduler
        self.budget = budget
        self._options = options
        self._thread = ThreadPoolExecutor(1, "modelpool-load")

    async def load(self, snapshot: Snapshot, predecessor: Deployment | Snapshot | None, patience: float) -> Deployment:
        """`predecessor` is the version that serves or, if none does, the one that would in this one's place."""
        await self.budget.reserve(snapshot.size, patience)
        try:
            before = predecessor.pool.model if isinstance(predecessor, Deployment) else predecessor
            model = await asyncio.get_running_loop().run_in_executor(self._thread, self._try_out, snapshot, before)
        except BaseException:
            self.budget.release(snapshot.size)
            raise
        deployment = Deployment(snapshot, Pool(model, self.scheduler))
        if isinstance(predecessor, Deployment):
            deployment.warning = changed_inputs(model.program.method(), predecessor.method)
        return deployment

    async def unload(self, deployment: Deployment) -> None:
        try:
            await deployment.unload()
        finally:
            self.budget.release(deployment.snapshot.size)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self.scheduler.close()

    def _warm_up(self, snapshot: Snapshot) -> WarmModel:
        file = snapshot.file
        options, objection = apply_tuning(snapshot.options, file.path, self.scheduler.cpus)
        model = warm_up(file.path, file.example, options, self.scheduler.cpus, self._options)
        if objection:
            logger.warning("%s runs with the exact defaults, since %s", quote(file.name), objection)
        if options.tuned:
            model.tuning = f"not used, since {objection}" if objection else "in use"
        return model

    def _try_out(self, snapshot: Snapshot, predecessor: WarmModel | Snapshot | None) -> WarmModel:
        model = self._warm_up(snapshot)
        try:
            if not snapshot.is_current():
                raise LoadError(f"{snapshot.file.path.name}: it changed while it was being loaded")
            if isinstance(predecessor, WarmModel):
                check_successor(model, predecessor)
            elif predecessor is not None and model.only_nan:
                self._check_against(model, predecessor)
        except BaseException:
            model.program.close()
            raise
        return model

    def _check_against(self, model: WarmModel, older: Snapshot) -> None:
        """Or a restart would hand the traffic to a version that was refused before it."""
        try:
            witness = self._warm_up(older)
        except ModelpoolError:
            return
        with witness.program:
            check_successor(model, witness)
