"""Hands memory back to the system, and tunes glibc's allocator. Other allocators need no tuning."""

import ctypes
import mmap
import sys
from contextlib import suppress
from pathlib import Path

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


def drop_mapped_pages(folder: Path) -> None:
    """Lets go of the pages of this folder's files that are mapped to be read. They come back if needed."""
    with suppress(OSError):  # only Linux lists them
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, access, *_, path = line.split(maxsplit=5)
            if access.startswith("r--") and path.startswith(f"{folder.resolve()}/"):
                start, end = (int(address, 16) for address in span.split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
