"""Loads a model and chooses, from its measured cost, how a pool will run it."""

import math
from dataclasses import dataclass
from pathlib import Path

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.errors import LoadError, ModelpoolError
from modelpool.runtime.memory import trim_allocator
from modelpool.runtime.options import ModelOptions
from modelpool.runtime.phases import Phases
from modelpool.runtime.pool.batcher import Batcher
from modelpool.runtime.pool.probe import fastest, probe_batching
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.program import Program, open_program
from modelpool.runtime.samples import find_sample
from modelpool.runtime.specs import Values

_WORK_FOR_A_THREAD = 0.01
_MOST_THREADS = 8
# Under this, handing a run to a thread costs more than the run.
_INLINE_COST = 100e-6
_LONGEST_INLINE_RUN = 1e-3
_MOST_INLINE_GROWTH = 64
_LONGEST_BATCH = 0.1


@dataclass
class WarmModel:
    """A Program that has had its trial run, with what was learnt from it."""

    program: Program
    options: ModelOptions
    clones: int
    predictors: list[Predictor]
    sample: Values | None
    cost: float | None
    """Seconds for one run on the sample."""
    batcher: Batcher
    batch_bytes: float
    inline_bytes: float
    """The largest request that may run on the event loop, or -1."""
    tuning: str | None = None

    def try_sample_of(self, other: "WarmModel") -> None:
        """A new version that takes the same inputs as the last must run on what that one ran on."""
        method = self.program.method()
        earlier = other.program.methods.get(method.name)
        if other.sample is not None and earlier is not None and earlier.inputs == method.inputs:
            try:
                self.predictors[0].run_validated(method.name, other.sample, method.output_names)
            except ModelpoolError as error:
                raise LoadError(f"the trial run failed on inputs that the version before takes: {error}") from error


def choose_threads(cost: float | None, cpus: int, clones: int | None = None) -> int:
    """Clones scale better than threads, so threads go only to long runs, and leave room for two clones."""
    most = min(int((cost or 0) / _WORK_FOR_A_THREAD), cpus // (clones or 2), _MOST_THREADS)
    return max((count for count in range(1, most + 1) if cpus % count <= cpus // 8), default=1)


def warm_up(path: Path, example: Path | None, options: ModelOptions, cpus: int, base: LoadOptions) -> WarmModel:
    """Blocks while it loads and measures. The caller closes the result's Program."""
    threads = min(options.threads or 1, cpus)
    program = open_program(path, options.engine, options.over(base, threads))
    try:
        phases = Phases()
        with phases("warm_up"):
            predictor, method = program.predictor(), program.method()
            sample = find_sample(predictor, method, example)
            cost = None
            if sample is not None:
                (cost,) = fastest(lambda: predictor.run_validated(method.name, sample, method.output_names))
            if options.threads is None and (better := choose_threads(cost, cpus, options.clones)) > 1:
                program.close()
                return warm_up(path, example, options.model_copy(update={"threads": better}), cpus, base)
            batcher = probe_batching(predictor, method, options.batching, sample, cost)
            clones = options.clones or (1 if options.device == "cuda" else cpus // threads)
            program.release_scratch([predictor])
            predictors = [predictor, *(program.predictor() for _ in range(clones - 1))]
            trim_allocator()
        program.phases_ms |= phases.milliseconds
    except BaseException:
        program.close()
        raise
    most_rows = [spec.max_shape[0] for spec in method.inputs if spec.max_shape and spec.max_shape[0] > 0]
    options = options.model_copy(update={"max_batch": min([options.max_batch, *most_rows])})
    batch_bytes, inline_bytes = math.inf, -1.0
    if sample is not None and cost is not None:
        sample_bytes = sum(getattr(value, "nbytes", 0) for value in sample.values())
        if options.batching == "auto":
            batch_bytes = sample_bytes * _LONGEST_BATCH / cost
        if program.bounded_cost and cost < _INLINE_COST:
            inline_bytes = sample_bytes * min(_LONGEST_INLINE_RUN / cost, _MOST_INLINE_GROWTH)
    return WarmModel(program, options, clones, predictors, sample, cost, batcher, batch_bytes, inline_bytes)
