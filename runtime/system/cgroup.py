"""The share of the machine that this process may use, under cgroup v1 or v2."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NO_LIMIT = 2**60  # cgroup v1 writes a huge number for none


def cpu_budget(root: Path = Path("/")) -> int:
    """How many threads can run at once without being throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_cpu_quota(folder) for folder in _folders("cpu", root)]
    return max(1, math.floor(min([allowed, *quotas])))


def memory_limit(root: Path = Path("/")) -> int | None:
    return min((limit for limit, _ in _memory_limits(root)), default=None)


def memory_pressure(root: Path = Path("/")) -> float:
    """The share of the memory limit that is in use, or 0 if there is no limit."""
    return max((_working_set(folder) / limit for limit, folder in _memory_limits(root)), default=0)


def _memory_limits(root: Path) -> Iterator[tuple[int, Path]]:
    for folder in _folders("memory", root):
        own = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        # Under v1, a limit on a cgroup that is outside the container's view shows only here.
        for limit in (*own, _stat(folder).get("hierarchical_memory_limit", "")):
            if limit.isdecimal() and 0 < int(limit) < _NO_LIMIT:
                yield int(limit), folder


def _working_set(folder: Path) -> int:
    """As the kubelet counts it: without the file pages that the kernel would drop first."""
    (used,) = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes") or ["0"]
    stat = _stat(folder)
    return int(used) - int(stat.get("total_inactive_file") or stat.get("inactive_file") or 0)


def _stat(folder: Path) -> dict[str, str]:
    words = _words(folder / "memory.stat")
    return dict(zip(words[::2], words[1::2], strict=False))


def _cpu_quota(folder: Path) -> float:
    match _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us"):
        case [quota, period] if quota.isdecimal():
            return int(quota) / int(period)
    return math.inf


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Our own cgroup and those above it, since a limit on any of them binds us."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, name = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            own = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
