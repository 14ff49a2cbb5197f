"""A pool at lower precision, which checks live requests against the exact model and gives way to it if they differ."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from random import random, randrange
from time import perf_counter
from typing import Any

import numpy as np

from modelpool.runtime.batching.collator import NotMergeableError, count_rows, pick_rows
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.errors import InvalidInputError, ModelpoolError, quote
from modelpool.runtime.core.job import AwaitedJob, Job
from modelpool.runtime.core.servable import run_job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.core.values import converted

logger = logging.getLogger(__name__)

_SHARE_OF_A_CPU, _LEAST_PAUSE = 0.02, 0.05
_REMEMBERED, _CHANCE = 100, 1 / 8


@dataclass
class Watch:
    """The errors of the latest checks."""

    name: str
    tolerance: float
    error_of: Callable[[Values, Values], float]
    is_by_labels: bool
    """If so, each error is 0 or 1, and the tolerance is a share of them."""
    errors: deque[float] = field(default_factory=partial(deque, maxlen=_REMEMBERED))

    @property
    def error(self) -> float:
        return sum(self.errors) / len(self.errors) if self.is_by_labels else min(max(self.errors), 1e9)

    def is_exceeded(self) -> bool:
        """One stray request is not enough."""
        misses = sum(error > (0 if self.is_by_labels else self.tolerance) for error in self.errors)
        return misses > max(1, self.tolerance * _REMEMBERED * self.is_by_labels)


class WatchedPool(Pool):
    """It owns the exact pool, once `watch` has given it one."""

    _exact: Pool | None = None
    _replacement: Pool | None = None
    """The exact pool, once it has taken over."""
    _checking: asyncio.Task[None] | None = None
    _next_check = 0.0

    def watch(self, exact: Pool, watch: Watch) -> None:
        self._exact, self._watch = exact, watch
        self.info, self.limits, self.stats = exact.info, exact.limits, exact.stats

    @property
    def depth(self) -> int:
        return (self._replacement.depth if self._replacement else 0) + super().depth

    def check_room(self, requests: int = 1) -> None:
        Pool.check_room(self._replacement or self, requests)

    def merge_limit(self, method: MethodSpec) -> int:
        return Pool.merge_limit(self._replacement or self, method)

    def submit(self, job: Job) -> bool:
        exact = self._replacement
        with suppress(InvalidInputError):  # the run says what is wrong
            job.inputs = converted(job.inputs)
            exact = exact or (None if all(map(_is_finite, job.inputs.values())) else self._exact)
            if not exact and not job.spare:
                self._maybe_check(job.inputs)
        if exact is None:
            return super().submit(job)
        if job.parts and not self._replacement:  # the other requests in it must get what they would alone
            raise NotMergeableError
        self.last_run = perf_counter()
        return exact.submit(job)

    def cancel(self, job: Job) -> None:
        super().cancel(job)
        if self._exact:
            self._exact.cancel(job)

    async def plan(self, method: MethodSpec) -> list[Operator]:
        return await Pool.plan(self._replacement or self, method)

    def describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        pool, load = Pool.describe(self._replacement or self)
        checks = len(self._watch.errors)
        accuracy = {"tolerance": self._watch.tolerance, "live_error": self.live_error, "checks": checks}
        return pool, load | {"tuning": self.tuning, "accuracy": accuracy}

    def shrinker(self) -> Callable[[], None]:
        releases = [super().shrinker(), *([self._exact.shrinker()] if self._exact else [])]

        def release() -> None:
            for one in releases:
                one()

        return release

    def close(self) -> None:
        super().close()
        if self._exact:
            self._exact.close()

    def _maybe_check(self, inputs: Values) -> None:
        """By chance, since the first request after a pause, or the first row of one, may not be like the rest."""
        if self._exact and not self._checking and perf_counter() > self._next_check and random() < _CHANCE:
            rows = count_rows(inputs) if self.info.bare.takes_rows else 0
            one = pick_rows(inputs, [randrange(rows)]) if rows else inputs
            self._checking = asyncio.create_task(self._check(self._exact, one))

    async def _check(self, exact: Pool, inputs: Values) -> None:
        """Both runs use only spare capacity."""
        method, answers, busy = self.info.bare, [], 0.0
        try:
            for pool in (self, exact):
                job = AwaitedJob(method.name, inputs, method.output_names, perf_counter() + self.limits.timeout)
                job.spare = True
                answers.append(await run_job(pool, job))
                busy += (job.ended_at - job.started_at) * self.program.threads
            self._note(exact, await self._scheduler.compute(partial(self._watch.error_of, *answers)))
        except ModelpoolError:  # it gave way to a request, or the inputs don't run
            pass
        finally:
            pause = max(busy, self.cost or 0) / _SHARE_OF_A_CPU
            self._checking, self._next_check = None, perf_counter() + max(pause, _LEAST_PAUSE)

    def _note(self, exact: Pool, error: float) -> None:
        (watch := self._watch).errors.append(error)
        self.live_error = watch.error
        if watch.is_exceeded():
            reason = f"its error on live requests was over the tolerance of {watch.tolerance:g}"
            self._replacement, self.tuning = exact, f"int8 is no longer used, since {reason}"
            logger.warning("%s runs at full precision from now on, since %s", quote(watch.name), reason)


def _is_finite(value: object) -> bool:
    """int8 would turn NaN or infinity into a number."""
    return not isinstance(value, np.ndarray) or value.dtype.kind != "f" or bool(np.isfinite(value).all())
