"""Takes memory back from served models: on request, once they have been idle, and near the memory limit."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter

from modelpool.runtime.cgroup import memory_pressure
from modelpool.runtime.memory import Shrinkage, measure_release
from modelpool.runtime.repository.deployment import Deployment

logger = logging.getLogger(__name__)

_HIGHEST_PRESSURE = 0.8


class Shrinker:
    """Only the event loop's thread calls it."""

    def __init__(self, idle_seconds: float) -> None:
        self.shrinks = 0
        self.released_bytes = 0
        self._idle_seconds = idle_seconds
        self._turn = asyncio.Lock()  # so that no shrink reports another's bytes

    async def shrink(self, deployments: Sequence[Deployment]) -> Shrinkage:
        with ExitStack() as leases:
            pools = [leases.enter_context(deployment).pool for deployment in deployments]
            async with self._turn:
                steps = [pool.shrinker() for pool in pools]
                result = await asyncio.to_thread(measure_release, lambda: [step() for step in steps])
        self.shrinks += 1
        self.released_bytes += result.released_bytes
        return result

    async def shrink_if_due(self, deployments: Sequence[Deployment]) -> None:
        due = [deployment for deployment in deployments if deployment.pool.last_run]
        if due and memory_pressure() < _HIGHEST_PRESSURE:
            due = [deployment for deployment in due if self._is_idle(deployment)]
        if due:
            result = await self.shrink(due)
            logger.debug("an automatic shrink released %d bytes", result.released_bytes)

    def _is_idle(self, deployment: Deployment) -> bool:
        rested = perf_counter() - (deployment.pool.last_run or 0)
        return 0 < self._idle_seconds < rested and not deployment.leases
