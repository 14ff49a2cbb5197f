"""Takes memory back from served models: on request, once they have been idle, and near the memory limit."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import perf_counter

from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.system.cgroup import memory_limit, memory_pressure
from modelpool.runtime.system.memory import Shrinkage, measure_release

logger = logging.getLogger(__name__)

_HIGHEST_PRESSURE = 0.8


class Shrinker:
    """Only the event loop's thread calls it."""

    def __init__(self, idle_seconds: float) -> None:
        self.shrinks = 0
        self.released_bytes = 0
        self._idle_seconds = idle_seconds
        self._is_limited = memory_limit() is not None
        self._turn = asyncio.Lock()  # so that no shrink reports another's bytes

    async def shrink(self, versions: Sequence[LoadedVersion]) -> Shrinkage:
        with ExitStack() as leases:
            for version in versions:
                leases.callback(version.lease().release)
            async with self._turn:
                steps = [step for version in versions for step in version.shrinkers()]
                result = await asyncio.to_thread(measure_release, lambda: [step() for step in steps])
        self.shrinks += 1
        self.released_bytes += result.released_bytes
        return result

    async def shrink_if_due(self, served: Callable[[], Sequence[LoadedVersion]]) -> None:
        if not any(version.last_run for version in served()):
            return
        pressed = self._is_limited and await asyncio.to_thread(memory_pressure) >= _HIGHEST_PRESSURE
        if due := [version for version in served() if version.last_run and (pressed or self._is_idle(version))]:
            result = await self.shrink(due)
            logger.debug("an automatic shrink released %d bytes", result.released_bytes)

    def _is_idle(self, version: LoadedVersion) -> bool:
        rested = perf_counter() - version.last_run
        return 0 < self._idle_seconds < rested and version.leases == version.sessions
