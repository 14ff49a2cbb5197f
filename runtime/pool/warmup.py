"""Loads a model and chooses, from its measured cost, how a pool will run it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.memory import trim_allocator
from modelpool.runtime.options import ModelOptions
from modelpool.runtime.phases import Phases
from modelpool.runtime.pool.batcher import Batcher
from modelpool.runtime.pool.collator import Collator
from modelpool.runtime.pool.probe import LONGEST_BATCH, Probe, fastest, unproven
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.program import Program, open_program
from modelpool.runtime.sameness import is_records
from modelpool.runtime.samples import find_sample
from modelpool.runtime.specs import Values

_WORK_FOR_A_THREAD = 0.01
_MOST_THREADS = 8
# Under this, handing a run to a thread costs more than the run.
_INLINE_COST = 100e-6
_LONGEST_INLINE_RUN = 1e-3
_MOST_INLINE_GROWTH = 64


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
    only_nan: set[str]
    """The outputs that hold nothing but NaN for the sample."""
    tuning: str | None = None


def only_nan(answer: Values) -> set[str]:
    arrays = {
        name: np.array([[*row.values()] for row in value]) if is_records(value) else value
        for name, value in answer.items()
    }
    floats = {
        name: array for name, array in arrays.items() if isinstance(array, np.ndarray) and array.dtype.kind in "fV"
    }
    return {name for name, array in floats.items() if array.size and np.isnan(array).all()}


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
            cost, answer = None, dict[str, Any]()
            if sample is not None:
                (cost,) = fastest(
                    lambda: answer.update(predictor.run_validated(method.name, sample, method.output_names))
                )
            if options.threads is None and (better := choose_threads(cost, cpus, options.clones)) > 1:
                program.close()
                return warm_up(path, example, options.model_copy(update={"threads": better}), cpus, base)
            most_rows = [spec.max_shape[0] for spec in method.inputs if spec.max_shape and spec.max_shape[0] > 0]
            options = options.model_copy(update={"max_batch": min([options.max_batch, *most_rows])})
            batcher = _probe(program, predictor, options, sample, cost)
            clones = options.clones or (1 if options.device == "cuda" else cpus // threads)
            program.release_scratch([predictor])
            predictors = [predictor, *(program.predictor() for _ in range(clones - 1))]
            trim_allocator()
        program.phases_ms |= phases.milliseconds
    except BaseException:
        program.close()
        raise
    batch_bytes, inline_bytes = math.inf, -1.0
    if sample is not None and cost is not None:
        sample_bytes = sum(getattr(value, "nbytes", 0) for value in sample.values())
        if options.batching == "auto":
            batch_bytes = sample_bytes * LONGEST_BATCH / cost
        if program.bounded_cost and cost < _INLINE_COST:
            inline_bytes = sample_bytes * min(_LONGEST_INLINE_RUN / cost, _MOST_INLINE_GROWTH)
    return WarmModel(
        program, options, clones, predictors, sample, cost, batcher, batch_bytes, inline_bytes, only_nan(answer)
    )


def _probe(
    program: Program, predictor: Predictor, options: ModelOptions, sample: Values | None, cost: float | None
) -> Batcher:
    collator, probe = Collator(program.method()), None
    if sample is not None and cost is not None:
        probe = Probe(program, predictor, collator, sample, cost)
        collator.row_axes = probe.row_axes()
    if reason := "batching is set to off" if options.batching == "off" else collator.obstacle():
        return Batcher(collator, False, reason)
    if probe is None:
        return unproven(collator, options.batching, "no made-up input ran; add an example file")
    return probe.batcher(options.batching, options.max_batch)
