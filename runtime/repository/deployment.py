"""One version of one model, from its load to its unload."""

import asyncio
from time import monotonic
from typing import Literal, TypeAlias

from modelpool.runtime.pool.pool import Pool
from modelpool.runtime.repository.scanner import Snapshot

State: TypeAlias = Literal["loading", "ready", "unloading", "unloaded", "failed"]


class Deployment:
    """A pool that is lent out. It goes from ready to unloading to unloaded, and is freed after its last lease."""

    def __init__(self, snapshot: Snapshot, pool: Pool) -> None:
        self.snapshot = snapshot
        self.name = snapshot.file.name
        self.version = str(snapshot.file.version)
        self.pool = pool
        self.method = pool.program.method()
        self.warning: str | None = None
        self.state: State = "ready"
        self.leases = 0
        self.last_used = monotonic()
        self._drained = asyncio.Event()

    def __enter__(self) -> "Deployment":
        """Take a lease. There must be no `await` between finding a deployment and this."""
        self.leases += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.leases -= 1
        self.last_used = monotonic()
        if not self.leases and self.state == "unloading":
            self._drained.set()

    async def unload(self) -> None:
        """Call once it can no longer be found."""
        self.state = "unloading"
        if self.leases:
            await self._drained.wait()
        await asyncio.to_thread(self.pool.program.close)
        self.state = "unloaded"
