"""Turns a version on disk into a Servable, and frees it again."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.pipeline.task import with_task
from modelpool.runtime.pool.pool import Pool
from modelpool.runtime.pool.scheduler import Scheduler
from modelpool.runtime.pool.warmup import warm_up
from modelpool.runtime.repository.scanner import Snapshot
from modelpool.runtime.repository.succession import check_successor
from modelpool.runtime.repository.tuned import apply_tuning
from modelpool.runtime.servable import Servable, Trial
from modelpool.runtime.tasks.reading import find_task

logger = logging.getLogger(__name__)


class Loader:
    """Loads one model at a time, off the event loop, since a load briefly needs a few times the model's memory."""

    def __init__(self, scheduler: Scheduler, options: LoadOptions) -> None:
        self._scheduler = scheduler
        self._options = options
        self._thread = ThreadPoolExecutor(1, "modelpool-load")

    async def load(self, snapshot: Snapshot, before: Trial | None, older: Sequence[Snapshot]) -> Servable:
        """`before` is from the version that last served. `older` would serve in this one's place, best first."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._try_out, snapshot, before, older)

    async def unload(self, servable: Servable) -> None:
        await asyncio.to_thread(servable.close)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _try_out(self, snapshot: Snapshot, before: Trial | None, older: Sequence[Snapshot]) -> Servable:
        pool = self._warm_up(snapshot)
        try:
            if not snapshot.is_current():
                raise LoadError(f"{snapshot.file.path.name}: it changed while it was being loaded")
            if before is None and pool.trial.only_nan:  # or a restart would let in a version that was refused
                trials = filter(None, map(self._trial_of, older))
                before = next((trial for trial in trials if trial.only_nan != pool.trial.only_nan), None)
            if before is not None:
                check_successor(pool.program, pool.trial, before)
            return self._with_steps(pool, snapshot)
        except BaseException:
            pool.close()
            raise

    def _with_steps(self, pool: Pool, snapshot: Snapshot) -> Servable:
        if task := find_task(pool.program, snapshot.settings):
            return with_task(pool, task, self._scheduler, snapshot.file.task_leads)
        if refusal := pool.program._refusal:
            logger.warning("%s takes only tensors, since %s", quote(snapshot.file.name), refusal)
        pool.refusal = refusal
        return pool

    def _warm_up(self, snapshot: Snapshot) -> Pool:
        file = snapshot.file
        settings, objection = apply_tuning(snapshot.settings, file.path, self._scheduler.cpus)
        pool = warm_up(file.path, file.example, settings, self._scheduler, self._options)
        if objection:
            logger.warning("%s runs with the exact defaults, since %s", quote(file.name), objection)
        if settings.tuned:
            pool.tuning = f"not used, since {objection}" if objection else "in use"
        return pool

    def _trial_of(self, snapshot: Snapshot) -> Trial | None:
        try:
            pool = self._warm_up(snapshot)
        except ModelpoolError:
            return None
        pool.close()
        return pool.trial
