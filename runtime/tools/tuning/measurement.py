"""One way to run a model, measured through the same pool that would serve it."""

import asyncio
from dataclasses import dataclass
from itertools import cycle
from time import perf_counter

import numpy as np

from modelpool.runtime.batching.collator import count_rows, pick_rows
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.job import AwaitedJob
from modelpool.runtime.core.specs import MethodSpec, Values

_LEAST_ANSWERS_EACH = 3


@dataclass(frozen=True)
class Speed:
    rate: float
    """Requests a second."""
    p99: float
    """Seconds."""
    in_flight: int


def requests_from(method: MethodSpec, sample: Values) -> list[Values]:
    """One for each of the sample's rows, where the model takes rows."""
    rows = count_rows(sample) if method.takes_rows else 0
    return [pick_rows(sample, [row]) for row in range(rows)] or [sample]


def answers(pool: Pool, requests: list[Values]) -> list[Values]:
    method = pool.program.method()
    with pool.program.predictor() as predictor:
        return [predictor.run_validated(method.name, inputs, method.output_names) for inputs in requests]


def best_speed(pool: Pool, requests: list[Values], seconds: float, limit: float | None) -> Speed:
    """With every clone kept busy or, under a limit on p99, with as many requests in flight as that allows."""
    most = pool.clones * (min(16, pool.max_batch) if pool.batcher.enabled else 2)
    loads = [most] if limit is None else sorted({1, pool.clones, min(4 * pool.clones, most), most})
    speeds: list[Speed] = []
    for in_flight in loads:
        speeds.append(asyncio.run(_measure(pool, requests, seconds, in_flight)))
        if limit is not None and speeds[-1].p99 > limit:
            break
    return max(speeds[:-1] if limit and speeds[-1].p99 > limit else speeds, key=lambda one: one.rate, default=speeds[0])


async def _measure(pool: Pool, requests: list[Values], seconds: float, in_flight: int) -> Speed:
    method, inputs, times = pool.info.bare, cycle(requests), []

    async def caller(answers_wanted: int, until: float) -> None:
        while (answers_wanted := answers_wanted - 1) >= 0 or perf_counter() < until:
            asked = perf_counter()
            await asyncio.sleep(0)  # as reading a request would, this lets the other callers have a turn
            pool.submit(job := AwaitedJob(method.name, next(inputs), method.output_names, asked + 1e6))
            await job.answer
            times.append(perf_counter() - asked)

    await asyncio.gather(*(caller(1, 0) for _ in range(in_flight)))
    times.clear()
    started = perf_counter()
    await asyncio.gather(*(caller(_LEAST_ANSWERS_EACH, started + seconds) for _ in range(in_flight)))
    return Speed(len(times) / (perf_counter() - started), float(np.percentile(times, 99)), in_flight)
