"""Keeps the loaded models within a number of bytes."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Protocol

from modelpool.runtime.core.errors import LoadError, OverloadedError

_SECONDS_BETWEEN_LOOKS = 0.005


class Tenant(Protocol):
    @property
    def size(self) -> int: ...

    def idle_since(self) -> float | None:
        """None if it holds nothing, or must not be evicted now."""

    def evict(self) -> Awaitable[object]:
        """Stops serving at once. The result ends when the bytes have been released."""


class MemoryBudget:
    """Only the event loop's thread calls it."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.used = 0
        self.tenants: set[Tenant] = set()
        self._line: list[object] = []

    @property
    def free(self) -> float:
        return math.inf if self.limit is None else self.limit - self.used

    def obtainable(self, by: Tenant) -> float:
        others = () if self.limit is None else self.tenants - {by}
        return self.free + sum(tenant.size for tenant in others if tenant.idle_since() is not None)

    def check_fits(self, size: int) -> None:
        if self.limit is not None and size > self.limit:
            raise LoadError(f"its {size} bytes can never fit in the budget of {self.limit} (--memory-budget)")

    async def reserve(self, size: int, wanted: Callable[[], bool], overdraft: int = 0) -> None:
        """Evicts idle tenants, the least recently used first. If all are busy, it queues while it is `wanted`."""
        self._line.append(ticket := object())
        try:
            while self._line[0] is not ticket or size > self.free + overdraft:
                idle = {tenant: since for tenant in self.tenants if (since := tenant.idle_since()) is not None}
                if idle and self._line[0] is ticket:
                    await asyncio.shield(min(idle, key=idle.__getitem__).evict())
                elif wanted():
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                else:
                    raise OverloadedError("no room")
            self.used += size
        finally:
            self._line.remove(ticket)

    def release(self, size: int) -> None:
        self.used -= size
