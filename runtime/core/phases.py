"""Timing for the steps of a load."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Phases:
    """Milliseconds by phase, in the order that they began: `with phases("verify"): ...`."""

    def __init__(self) -> None:
        self.milliseconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        before, started = self.milliseconds.setdefault(name, 0.0), time.perf_counter()
        yield
        self.milliseconds[name] = round(before + (time.perf_counter() - started) * 1e3, 3)
