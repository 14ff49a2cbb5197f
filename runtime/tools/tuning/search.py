"""Which ways to run a model are tried, and which one wins."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import warm_up
from modelpool.runtime.core.errors import LoadError, ModelpoolError
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines import engines_for
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.tools.tuning.measurement import Speed, answers, best_speed, relative_error, requests_from
from modelpool.runtime.tools.tuning.task_samples import disagreement, read_samples

Choice = dict[str, Any]
Progress = Callable[[list[Any], str], Iterable[Any]]
"""Wraps a list of steps, with a title."""

_EXACT = 1e-4  # what another order of summation may change
_LEAST_GAIN = 1.05
_LEAST_GAIN_FOR_LOST_PRECISION = 1.2
_REMATCHES = 3


@dataclass
class Result:
    choice: Choice
    speed: Speed | None = None
    error: float | None = None
    objection: str | None = None
    agreement: str | None = None


@dataclass
class Search:
    """Engines and precisions first, then the best one's clones, threads and batching."""

    manifest: Manifest
    options: ModelSettings
    fixed: Collection[str]
    """The options that the user has set, which stay as they are."""
    cpus: int
    base: LoadOptions
    seconds: float
    latency_limit: float | None = None
    tolerance: float | None = None
    samples: Path | None = None
    """Texts or images, for a model with a task."""
    results: list[Result] = field(default_factory=list)
    """The defaults come first."""

    def run(self, progress: Progress) -> Result | None:
        """None if nothing is within the latency limit."""
        if self.tolerance is not None and self.manifest.example is None and self.samples is None:
            raise LoadError("a tolerance is checked on your own inputs: add an example file, or give --example")
        self._scheduler = Scheduler(self.cpus)
        self._take_reference()
        for change in progress([{}, *self._engines()], "Engines"):
            self._try(change)
        if self.results[0].speed is None:
            raise LoadError(f"it can't be measured: {self.results[0].objection}")
        leader = self._best().choice
        for layout in progress(self._layouts(), "Clones, threads and batching"):
            self._try(leader | layout)
        winner = self._rematch(self.results[0], self._best(), progress)
        return winner if self._rank(winner.speed)[0] else None

    def _take_reference(self) -> None:
        exact = {"precision": "float32", "clones": 1} | (
            {} if self.options.precision == "float32" else {"engine": None}
        )
        model = self._load(exact)
        with model.program:
            if (example := model.info.examples.get(model.info.bare.name)) is None:
                raise LoadError("no made-up input ran: add an example file, or give --example")
            self._method = model.program.method()
            self._requests: list[Values] = requests_from(self._method, example)
            self._task, info = (
                model.program._find_task(self.options, model.info) if self.samples else (None, model.info)
            )
            if self.samples and self._task:
                self._requests = read_samples(self.samples, self._task)
            elif self.samples:
                why = info.task_refusal or "it has no text or image task"
                raise LoadError(f"the example must be a .npz of the model's inputs, since {why}")
            self._exact = answers(model, self._requests)

    def _engines(self) -> Iterator[Choice]:
        engines = engines_for(self.manifest.main)
        current = self.options.engine or engines[0].name, self.options.precision
        for engine in engines:
            lower = engine.precisions if self.tolerance is not None and "precision" not in self.fixed else current[1:]
            for precision in lower:
                allowed = engine.is_installed() and self.options.engine in (None, engine.name)
                if allowed and (engine.name, precision) != current:
                    yield {"engine": engine.name, "precision": precision}

    def _layouts(self) -> list[Choice]:
        widths = sorted({self.cpus, *(2**power for power in range(self.cpus.bit_length()))})
        return [
            {"clones": self.cpus // threads, "threads": threads, "batching": batching}
            for threads in widths
            for batching in ("on", "off")
        ]

    def _try(self, change: Choice) -> None:
        change = change | self.options.model_dump(include=set(self.fixed) & set(change))
        if any(result.choice == change for result in self.results):
            return
        result = Result(change)
        try:
            model = self._load(change)
            with model.program:
                result.choice = _as_loaded(model)
                if any(earlier.choice == result.choice for earlier in self.results):
                    return
                result.error, result.agreement = self._compare(answers(model, self._requests))
                result.objection = self._objection(model, result.error)
                result.speed = None if result.objection else self._speed(model)
        except ModelpoolError as error:
            result.objection = str(error)
        self.results.append(result)

    def _compare(self, got: list[Values]) -> tuple[float, str | None]:
        return disagreement(self._task, got, self._exact) if self._task else (relative_error(got, self._exact), None)

    def _objection(self, model: Pool, error: float) -> str | None:
        method = model.program.method()
        if [spec.dtype for spec in method.inputs] != [spec.dtype for spec in self._method.inputs]:
            return "it takes other inputs"
        if model.batcher.enabled and not model.batcher.proven and "batching" not in self.fixed:
            return "the sample can't show that batching is safe"
        if model.program.precision == "float32":
            return "its answers differ" if error > max(_EXACT, self.tolerance or 0) else None
        return "over the tolerance" if self.tolerance is not None and error > self.tolerance else None

    def _rematch(self, defaults: Result, challenger: Result, progress: Progress) -> Result:
        """The best of many noisy trials is partly luck, so it must beat the defaults again, in turns."""
        if challenger is defaults:
            return defaults
        with ExitStack() as stack:
            pair = []
            for result in (defaults, challenger):
                pair.append(self._load(result.choice))
                stack.enter_context(pair[-1].program)
            rounds = [[*map(self._speed, pair)] for _ in progress([None] * _REMATCHES, "Against the defaults")]
        for result, speeds in zip((defaults, challenger), zip(*rounds, strict=True), strict=True):
            result.speed = sorted(speeds, key=self._rank)[_REMATCHES // 2]
        within, rate = self._rank(defaults.speed)
        as_exact = challenger.choice["precision"] == defaults.choice["precision"]
        gain = _LEAST_GAIN if as_exact else _LEAST_GAIN_FOR_LOST_PRECISION
        return challenger if self._rank(challenger.speed) > (within, rate * gain) else defaults

    def _best(self) -> Result:
        return max(self.results, key=lambda result: self._rank(result.speed))

    def _rank(self, speed: Speed | None) -> tuple[bool, float]:
        """Whether it is within the limit, then how good it is."""
        if speed is None:
            return False, 0
        within = self.latency_limit is None or speed.p99 <= self.latency_limit
        return within, speed.rate if within else 1 / speed.p99

    def _speed(self, model: Pool) -> Speed:
        return best_speed(model, self._requests, self.seconds, self.latency_limit)

    def _load(self, change: Choice) -> Pool:
        options = self.options.model_copy(update=change | {"max_queue": 2**20})
        return warm_up(self.manifest, options, self._scheduler, self.base)


def _as_loaded(model: Pool) -> Choice:
    program = model.program
    return {
        "engine": program.engine,
        "precision": program.precision,
        "clones": model.clones,
        "threads": program.threads,
        "batching": "on" if model.batcher.enabled else "off",
    }
