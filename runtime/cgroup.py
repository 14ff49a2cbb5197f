"""The share of the machine that this process may use, under cgroup v1 or v2."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_budget(root: Path = Path("/")) -> int:
    """How many threads can run at once without being throttled."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_cpu_quota(folder) for folder in _folders("cpu", root)]
    return max(1, math.floor(min([allowed, *quotas])))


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
