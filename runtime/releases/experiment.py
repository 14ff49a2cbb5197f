"""A canary or a shadow: which requests it gets, and how it has done on them. Only the event loop calls this."""

import random
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import xxhash

from modelpool.runtime.core.errors import InvalidInputError, ModelpoolError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.settings import ExperimentSettings
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.core.values import conform_all, converted
from modelpool.runtime.releases.comparison import Comparison

_LATENCIES_KEPT = 1024


class Route(NamedTuple):
    """A request as one version takes it."""

    version: ServableHandle
    method: MethodSpec
    inputs: Values


class Experiment:
    """Its figures last for as long as the same two versions are compared in the same mode."""

    candidate: ServableHandle | None = None
    load_error: str | None = None

    def __init__(self, name: str, settings: ExperimentSettings, default: int | None) -> None:
        self.settings, self.default = settings, default
        self.failed = self.skipped = self.answered = self.default_failed = 0
        self.last_error: str | None = None
        self.latencies: dict[str, deque[float]] = {
            side: deque(maxlen=_LATENCIES_KEPT) for side in ("default", "candidate")
        }
        self._seed = xxhash.xxh3_64_intdigest(f"{name}/{settings.version}".encode())
        self.comparison = Comparison()

    @property
    def is_canary(self) -> bool:
        return self.settings.mode == "canary"

    def picks(self, routing_key: bytes | None = None) -> bool:
        """A key gets the same side on every replica, and stays with the candidate as its share grows."""
        draw = xxhash.xxh3_64_intdigest(routing_key, self._seed) / 2**64 if routing_key else random.random()
        return draw < self.settings.share

    def fit(self, usual: Route) -> Route | None:
        """The default's inputs as the candidate takes them. If it can't take them, that is counted."""
        if self.candidate is None:
            self.failed += self.load_error is not None
            self.skipped += self.load_error is None
            return None
        info, method, inputs = self.candidate.info, usual.method, usual.inputs
        try:
            is_named = method is not usual.version.info.default and not info.default.is_open_ended
            own = info.method(method.name if is_named else None, inputs.keys)
            if self.is_canary and not own.is_open_ended and (lost := {*method.output_names} - {*own.output_names}):
                raise InvalidInputError(f"it doesn't give the output {quote(min(lost))}")
            if own.lists_results != method.lists_results:
                raise InvalidInputError("only one of the two versions yields")
            if own.inputs != method.inputs:
                given = converted(inputs).items()
                inputs = conform_all(
                    own, {name: _carried(one, method.input(name), own.input(name)) for name, one in given}
                )
            return Route(self.candidate, own, inputs)
        except ModelpoolError as error:
            self.count_failure(error, str(error).partition(", got ")[0])
            return None

    def count_failure(self, error: Exception, text: str | None = None) -> None:
        """An error's own text may quote a caller's values."""
        self.failed += 1
        self.last_error = text or (
            "it refused the inputs" if isinstance(error, InvalidInputError) else type(error).__name__
        )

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
            | self.comparison.report()
            | {"latency_ms": latency, "error": error or self.last_error}
        )


def _carried(value: Any, old: TensorSpec, new: TensorSpec) -> Any:
    """An input that was read for the default, as it would have been read for the candidate."""
    if old.numpy_dtype.kind in "fV" and new.numpy_dtype.itemsize > old.numpy_dtype.itemsize:
        raise new.invalid(f"it takes {new.dtype}, and the default has already rounded the request")
    if not old.columns or not new.columns:
        return value
    if lost := [name for name in new.columns if name not in old.columns]:
        raise new.invalid(f"it takes the column {quote(lost[0])}, and the default doesn't")
    return value[:, [*map(old.columns.index, new.columns)]]
