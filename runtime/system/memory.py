"""The process's memory, as the operating system sees it."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

_libc = ctypes.CDLL(None) if sys.platform == "linux" else object()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@dataclass(frozen=True)
class Shrinkage:
    released_bytes: int
    resident_bytes_before: int
    resident_bytes_after: int


def resident_bytes() -> int:
    """PSS, which counts a shared page once, over this process and its workers."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children()):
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


def trim_allocator() -> None:
    """Hand free pages back. glibc keeps them until asked; other allocators need no call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def use_one_heap() -> None:
    """glibc gives threads heaps of their own, and never trims the top of those."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def keep_freed_pages() -> None:
    """Or each large body pays for its pages anew, which is a third of decoding it. A shrink hands them back."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc takes
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
