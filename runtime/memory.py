"""The process's memory, as the operating system sees it."""

import ctypes

_libc = ctypes.CDLL(None)


def trim_allocator() -> None:
    """Hand free pages back. glibc keeps them until asked; other allocators need no call."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
