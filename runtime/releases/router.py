"""A version on trial: it shadows the default, or answers a share of its requests. Only the event loop calls this."""

import asyncio
import random
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import InvalidInputError, ModelpoolError, OverloadedError, quote
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.settings import ExperimentSettings
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import conform_all, converted, size_of
from modelpool.runtime.releases.comparison import Comparison, Difference, differences

_LATENCIES_KEPT = 1024
_MOST_IN_HAND, _MOST_BYTES_IN_HAND = 64, 64 * 2**20
_QUICK_TO_COMPARE = 64 * 1024


class Fitted(NamedTuple):
    servable: Servable
    method: MethodSpec
    inputs: Values


class Answered(NamedTuple):
    """A request that the default has answered."""

    id: str
    method: MethodSpec
    inputs: Values
    asked: tuple[str, ...]
    options: Mapping[str, Any]
    outputs: Values
    seconds: float


class Experiment:
    """Its figures last for as long as the same two versions are compared in the same mode."""

    candidate: Servable | None = None
    load_error: str | None = None

    def __init__(self, name: str, settings: ExperimentSettings, default: int | None) -> None:
        self.settings, self.default = settings, default
        self.failed = self.skipped = self.answered = self.default_failed = 0
        self.last_error: str | None = None
        self.latencies: dict[str, deque[float]] = {
            side: deque(maxlen=_LATENCIES_KEPT) for side in ("default", "candidate")
        }
        self._seed = xxhash.xxh3_64_intdigest(f"{name}/{settings.version}".encode())
        self._comparison = Comparison()
        self._in_hand: dict[Job, int] = {}

    @property
    def is_canary(self) -> bool:
        return self.settings.mode == "canary"

    def picks(self, routing_key: bytes | None = None) -> bool:
        """A key gets the same side on every replica, and stays with the candidate as its share grows."""
        draw = xxhash.xxh3_64_intdigest(routing_key, self._seed) / 2**64 if routing_key else random.random()
        return draw < self.settings.share

    def fit(self, method: MethodSpec, inputs: Values) -> Fitted | None:
        """The default's inputs as the candidate takes them. If it can't take them, that is counted."""
        if self.candidate is None:
            self.failed += self.load_error is not None
            self.skipped += self.load_error is None
            return None
        try:
            own = self.candidate.methods.get(method.name) or self.candidate.method()
            if self.candidate.method().is_open_ended and not method.is_open_ended:  # it has gained a handler
                own = self.candidate.method()
            if self.is_canary and not own.is_open_ended and (lost := {*method.output_names} - {*own.output_names}):
                raise InvalidInputError(f"it doesn't give the output {quote(min(lost))}")
            if own.inputs != method.inputs:
                given = converted(inputs).items()
                inputs = conform_all(
                    own, {name: _carried(one, method.input(name), own.input(name)) for name, one in given}
                )
            return Fitted(self.candidate, own, inputs)
        except ModelpoolError as error:
            self.count_failure(error, str(error).partition(", got ")[0])
            return None

    def count_failure(self, error: Exception, text: str | None = None) -> None:
        """An error's own text may quote a caller's values."""
        self.failed += 1
        self.last_error = text or (
            "it refused the inputs" if isinstance(error, InvalidInputError) else type(error).__name__
        )

    def shadow(self, scheduler: Scheduler, describe: Callable[[], Answered]) -> None:
        """Runs a request on the candidate too, if it is picked and there is capacity to spare."""
        if not self.picks():
            return
        if len(self._in_hand) >= _MOST_IN_HAND or not scheduler.has_spare_capacity():
            self.skipped += 1
            return
        request = describe()
        if (size := size_of(request.inputs) + size_of(request.outputs)) + sum(
            self._in_hand.values()
        ) > _MOST_BYTES_IN_HAND and self._in_hand:
            self.skipped += 1
        elif fitted := self.fit(request.method, request.inputs):
            job = _Shadow(fitted, request, partial(self._compare, scheduler, request))
            self._in_hand[job] = size
            job.start()

    def report(self) -> dict[str, Any]:
        latency = {
            side: dict(zip(("p50", "p99"), (np.percentile(seconds, [50, 99]) * 1e3).round(3).tolist(), strict=True))
            for side, seconds in self.latencies.items()
            if seconds
        }
        counts = {name: getattr(self, name) for name in ("failed", "skipped", "answered", "default_failed")}
        error = self.load_error and f"it can't load: {self.load_error}"
        return (
            self.settings.model_dump()
            | counts
            | self._comparison.report()
            | {"latency_ms": latency, "error": error or self.last_error}
        )

    def _compare(self, scheduler: Scheduler, request: Answered, job: Job, outcome: Outcome) -> None:
        size = self._in_hand.pop(job)
        if isinstance(outcome, OverloadedError):
            self.skipped += 1
        elif isinstance(outcome, Exception):
            self.count_failure(outcome)
        else:
            self.latencies["default"].append(request.seconds)
            self.latencies["candidate"].append(job.ended_at - job.started_at)
            if size <= _QUICK_TO_COMPARE:
                self._comparison.add(request.id, differences(request.outputs, outcome))
            else:
                work = scheduler.compute(partial(differences, request.outputs, outcome))
                work.add_done_callback(partial(self._add, request.id))

    def _add(self, request_id: str, work: asyncio.Future[dict[str, Difference]]) -> None:
        if not work.cancelled():
            self._comparison.add(request_id, work.result())


def _carried(value: Any, old: TensorSpec, new: TensorSpec) -> Any:
    """An input that was read for the default, as it would have been read for the candidate."""
    if old.numpy_dtype.kind in "fV" and new.numpy_dtype.itemsize > old.numpy_dtype.itemsize:
        raise new.invalid(f"it takes {new.dtype}, and the default has already rounded the request")
    if not old.columns or not new.columns:
        return value
    if lost := [name for name in new.columns if name not in old.columns]:
        raise new.invalid(f"it takes the column {quote(lost[0])}, and the default doesn't")
    return value[:, [*map(old.columns.index, new.columns)]]


class _Shadow(Job):
    spare = True

    def __init__(self, fitted: Fitted, request: Answered, then: Callable[[Job, Outcome], None]) -> None:
        self._servable, self.method, self.inputs = fitted.servable, fitted.method.name, fitted.inputs
        self.outputs = fitted.method.select_outputs(
            [name for name in request.asked if name in fitted.method.output_names]
        )
        self.options, self.deadline, self._then = request.options, perf_counter() + fitted.servable.timeout, then
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        try:
            if self._servable.lease().submit(self):
                self._timer = asyncio.get_running_loop().call_later(self._servable.timeout, self._give_up)
        except ModelpoolError as error:
            self.finish(error)

    def finish(self, outcome: Outcome) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._servable.release()
        self._then(self, outcome)

    def _give_up(self) -> None:
        self._servable.cancel(self)
        self.finish(TimeoutError(f"no answer from version {quote(self._servable.version)}"))
