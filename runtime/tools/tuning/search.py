"""Which ways to run a model are tried, and which one wins."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import warm_up
from modelpool.runtime.core.errors import LoadError, ModelpoolError
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines import engines_for
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.library.quantised import Record, digests_of, made_up_noise, with_record
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.places import QUANTISABLE
from modelpool.runtime.tasks.agreement import disagreement
from modelpool.runtime.tools.tuning.measurement import Speed, answers, best_speed, requests_from
from modelpool.runtime.tools.tuning.task_samples import read_samples

Choice = dict[str, Any]
Progress = Callable[[list[Any], str], Iterable[Any]]
"""Wraps a list of steps, with a title."""

_EXACT = 1e-4  # what another order of summation may change
_LEAST_GAIN = 1.05
_LEAST_GAIN_FOR_LOST_PRECISION = 1.2
_REMATCHES = 3
_INT8 = {"engine": "onnxruntime", "precision": "int8"}
_FEWEST_SAMPLES, _MOST_TO_CALIBRATE, _MOST_TO_RANK_LAYERS = 8, 64, 4
_HEADROOM = 0.8  # or live requests, which are many more than the samples, would soon pass the tolerance
IN_FLOAT = "layers in float"
"""In the choice of a calibrated graph."""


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
        self._scheduler, self._folder = Scheduler(self.cpus), TemporaryDirectory(prefix="modelpool-")
        self._take_reference()
        for change in progress([{}, *self._engines()], "Engines"):
            self._try(change)
        if self.results[0].speed is None:
            raise LoadError(f"it can't be measured: {self.results[0].objection}")
        if self._may_calibrate():
            try:
                with failing_as(LoadError, "it can't be quantised"):
                    self._try_int8(progress)
            except LoadError as error:
                self.results.append(Result(dict(_INT8), objection=str(error)))
        leader = self._best().choice
        for layout in progress(self._layouts(), "Clones, threads and batching"):
            self._try(leader | layout)
        winner = self._rematch(self.results[0], self._best(), progress)
        return winner if self._rank(winner.speed)[0] else None

    @property
    def held_out(self) -> int:
        return len(self._requests)

    def graph_to_keep(self, winner: Result) -> bytes | None:
        """The winner's calibrated graph, if it has one, with its record."""
        if IN_FLOAT not in winner.choice:
            return None
        with self._load(winner.choice).program as quantised, self._load(self.results[0].choice).program as exact:
            record = Record(
                made_from=digests_of(self.manifest, exact),
                tolerance=self.tolerance,
                error=winner.error,
                held_out=self.held_out,
                by_task=self._task is not None,
                made_up_noise=made_up_noise(quantised, exact),
            )
        return with_record(self._file_of(winner.choice[IN_FLOAT]).read_bytes(), record)

    def _may_calibrate(self) -> bool:
        is_on_the_cpu = self.options.engine in (None, "onnxruntime") and not self.options.providers
        is_a_graph = self.manifest.main.suffix.lower() in QUANTISABLE
        return self.tolerance is not None and "precision" not in self.fixed and is_on_the_cpu and is_a_graph

    def _try_int8(self, progress: Progress) -> None:
        """In all layers, and then in fewer and fewer, until it is within the tolerance."""
        from modelpool.runtime.tools.tuning.calibration import Calibration
        from modelpool.runtime.tools.tuning.layers import counts_to_try, most_harmful_first

        if not self._to_calibrate:
            raise LoadError(f"it needs at least {_FEWEST_SAMPLES} samples, to calibrate on some and judge on the rest")
        with (model := self._load(self.results[0].choice)).program as exact:
            assert exact._path is not None
            calibration = Calibration(exact._path, progress(self._to_calibrate, "Calibrating"))
            few = self._to_calibrate[:_MOST_TO_RANK_LAYERS]
            their_answers = answers(model, few)

        def fits(layers: list[str], in_float: int) -> bool:
            self._file_of(in_float).write_bytes(calibration.quantised(layers[in_float:]))
            self._try(_INT8 | {IN_FLOAT: in_float})
            return self.results[-1].objection is None

        if not fits(calibration.layers, 0) and self.results[-1].error is not None:
            steps = progress(calibration.layers, "Finding the layers that lose the most")
            layers = most_harmful_first(calibration, steps, few, their_answers)
            for count in progress(counts_to_try(len(layers)), "Keeping those in float"):
                if fits(layers, count):
                    break

    def _file_of(self, in_float: int) -> Path:
        return Path(self._folder.name, f"{in_float}.onnx")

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
            self._to_calibrate: list[Values] = []
            if self._may_calibrate() and (count := len(self._requests)) >= _FEWEST_SAMPLES:
                chosen = {*Random(0).sample(range(count), min(count // 2, _MOST_TO_CALIBRATE))}
                self._to_calibrate = [self._requests[at] for at in chosen]
                self._requests = [one for at, one in enumerate(self._requests) if at not in chosen]
            self._exact = answers(model, self._requests)

    def _engines(self) -> Iterator[Choice]:
        engines = engines_for(self.manifest.main)
        current = self.options.engine or engines[0].name, self.options.precision
        for engine in engines:
            lower = engine.precisions if self.tolerance is not None and "precision" not in self.fixed else current[1:]
            for precision in (one for one in lower if one != "int8" or one == current[1]):  # that is calibrated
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
                result.choice = _as_loaded(model) | {key: change[key] for key in change.keys() & {IN_FLOAT}}
                if any(earlier.choice == result.choice for earlier in self.results):
                    return
                result.error, result.agreement = disagreement(self._task, answers(model, self._requests), self._exact)
                result.objection = self._objection(model, result.error)
                result.speed = None if result.objection and IN_FLOAT not in change else self._speed(model)
        except ModelpoolError as error:
            result.objection = str(error)
        self.results.append(result)

    def _objection(self, model: Pool, error: float) -> str | None:
        method = model.program.method()
        if [spec.dtype for spec in method.inputs] != [spec.dtype for spec in self._method.inputs]:
            return "it takes other inputs"
        if model.batcher.enabled and not model.batcher.proven and "batching" not in self.fixed:
            return "the sample can't show that batching is safe"
        if model.program.precision == "float32":
            return "its answers differ" if error > max(_EXACT, self.tolerance or 0) else None
        if self.tolerance is None or error <= self.tolerance * (_HEADROOM if model.program.precision == "int8" else 1):
            return None
        return "over the tolerance" if error > self.tolerance else "too near the tolerance"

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
        return max((one for one in self.results if not one.objection), key=lambda one: self._rank(one.speed))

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
        base = replace(self.base, quantised=self._file_of(change[IN_FLOAT]) if IN_FLOAT in change else None)
        return warm_up(self.manifest, options, self._scheduler, base)


def _as_loaded(model: Pool) -> Choice:
    program = model.program
    return {
        "engine": program.engine,
        "precision": program.precision,
        "clones": model.clones,
        "threads": program.threads,
        "batching": "on" if model.batcher.enabled else "off",
    }
