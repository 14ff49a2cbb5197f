"""An engine called directly, in one process for each core: the limit for any server."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from benchmarks.process import CORES


def calls_a_second(prepare: Callable[[], Callable[[], object]], seconds: float, cores: int = CORES) -> float:
    """`prepare` runs in each process, and returns the call to repeat."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cores, context) as processes:
        together = manager.Barrier(cores)
        return sum(
            one.result() for one in [processes.submit(_repeat, prepare, together, seconds) for _ in range(cores)]
        )


def _repeat(prepare, together, seconds: float) -> float:
    call = prepare()
    call()
    together.wait(120)
    started, calls = time.perf_counter(), 0
    while (taken := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls / taken
