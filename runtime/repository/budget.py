"""Keeps the loaded models within a number of bytes."""

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import Protocol

from modelpool.runtime.errors import LoadError, OverloadedError

_SECONDS_BETWEEN_LOOKS = 0.005


class Tenant(Protocol):
    def idle_since(self) -> float | None:
        """None if it holds nothing, or must not be evicted now."""

    def evict(self) -> Awaitable[None]:
        """Stops serving at once. The result ends when the bytes have been released."""


class MemoryBudget:
    """Only the event loop's thread calls it."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = 0
        self.tenants: set[Tenant] = set()
        self._turn = asyncio.Lock()

    def has_room(self, size: int) -> bool:
        return self.limit is None or self.used + size <= self.limit

    def can_ever_hold(self, size: int) -> bool:
        return self.limit is None or size <= self.limit

    async def reserve(self, size: int, patience: float) -> None:
        """Evicts idle tenants, the least recently used first. If all are busy, waits for `patience` seconds."""
        if not self.can_ever_hold(size):
            raise LoadError(f"its {size} bytes can never fit in the budget of {self.limit} (--memory-budget)")
        give_up = monotonic() + patience
        async with self._turn:
            while not self.has_room(size):
                idle = {tenant: since for tenant in self.tenants if (since := tenant.idle_since()) is not None}
                if idle:
                    await min(idle, key=idle.__getitem__).evict()
                elif monotonic() < give_up:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                else:
                    raise OverloadedError(f"models in use leave no room for its {size} bytes (--memory-budget)")
            self.used += size

    def release(self, size: int) -> None:
        self.used -= size
