"""The process's memory, as the operating system sees it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from modelpool.runtime.system.allocator import trim_allocator


@dataclass(frozen=True)
class Shrinkage:
    released_bytes: int
    resident_bytes_before: int
    resident_bytes_after: int


def resident_bytes() -> int:
    """PSS, which counts a shared page once, over this process and its workers."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            usage = process.memory_full_info()
            total += getattr(usage, "pss", usage.uss)
    return total


def measure_release(release: Callable[[], object]) -> Shrinkage:
    before = resident_bytes()
    release()
    trim_allocator()
    after = resident_bytes()
    return Shrinkage(max(0, before - after), before, after)
