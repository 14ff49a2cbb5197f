"""Tunes glibc's allocator. Other allocators need none of this."""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else object()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def trim_allocator() -> None:
    """Hand free pages back. glibc keeps them until asked."""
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
