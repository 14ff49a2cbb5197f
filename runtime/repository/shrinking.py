"""Takes memory back from served models: on request, and once they have been idle."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter

from modelpool.runtime.memory import Shrinkage, measure_release
from modelpool.runtime.repository.deployment import Deployment

logger = logging.getLogger(__name__)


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
        since = perf_counter() - self._idle_seconds
        idle = [one for one in deployments if one.pool.last_run and one.pool.last_run < since and not one.leases]
        if idle and self._idle_seconds:
            result = await self.shrink(idle)
            logger.debug("an idle shrink released %d bytes", result.released_bytes)
