"""Loads a model and chooses, from its measured cost, how a pool will run it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from modelpool.runtime.batching.batcher import Batcher
from modelpool.runtime.batching.collator import Collator
from modelpool.runtime.batching.generation import GenerationPool
from modelpool.runtime.batching.lending import LendingPool
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.probe import Probe, fastest, unproven
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.sameness import is_records
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.genai.protocol import GENERATOR, graph_for
from modelpool.runtime.library.opening import open_program
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.program import Program
from modelpool.runtime.library.samples import find_sample
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.system.allocator import trim_allocator

_WORK_FOR_A_THREAD = 0.01
_MOST_THREADS = 8
_LEAST_COST_TO_WIDEN = 0.001


def choose_threads(cost: float | None, cpus: int, clones: int | None = None) -> int:
    """Clones scale better than threads, so threads go only to long runs, and leave room for two clones."""
    most = min(int((cost or 0) / _WORK_FOR_A_THREAD), cpus // (clones or 2), _MOST_THREADS)
    return max((count for count in range(1, most + 1) if cpus % count <= cpus // 8), default=1)


def warm_up(
    manifest: Manifest, settings: ModelSettings, scheduler: Scheduler, base: LoadOptions, kind: type[Pool] = Pool
) -> Pool:
    """Blocks while it loads and measures. The caller closes the result."""
    threads = settings.threads or (_MOST_THREADS if graph_for(manifest.main) == GENERATOR else 1)
    program = open_program(manifest, settings, replace(base, threads=min(threads, scheduler.cpus)))
    try:
        if settings.state:
            program._declare_state(dict(settings.state))
        phases, method = Phases(), program.method()
        with phases("warm_up"), program.predictor() as predictor:
            info, cost = _try_out(program, predictor, manifest.example)
            takes_threads = settings.threads is None and program._batching is None
            if takes_threads and (better := choose_threads(cost, scheduler.cpus, settings.clones)) > 1:
                program.close()
                return warm_up(manifest, settings.model_copy(update={"threads": better}), scheduler, base, kind)
            most_rows = [spec.max_shape[0] for spec in method.inputs if spec.max_shape and spec.max_shape[0] > 0]
            settings = settings.model_copy(update={"max_batch": min([settings.max_batch, *most_rows])})
            batcher = _probe(program, predictor, settings, info.examples.get(method.name), cost)
            program.release_scratch([predictor])
            trim_allocator()
        program.phases_ms |= phases.milliseconds
        kind = GenerationPool if method.streams else kind
        kind = LendingPool if any(one.keeps_state for one in program.methods.values()) else kind
        return kind(program, info, settings, scheduler, cost, batcher)
    except BaseException:
        program.close()
        raise


def use_idle_cpus(pool: Pool, cpus: int) -> None:
    """A short run gains less than it costs to wake the threads."""
    if (threads := min(cpus, _MOST_THREADS)) > pool.program.threads and (pool.cost or 0) >= _LEAST_COST_TO_WIDEN:
        pool.widen(threads)


def only_nan(answer: Values) -> frozenset[str]:
    return frozenset(name for name, value in answer.items() if _is_only_nan(value))


def _is_only_nan(value: Any) -> bool:
    """Or infinite."""
    if isinstance(value, list) and not is_records(value):
        return all(map(_is_only_nan, value))
    array = np.array([[*row.values()] for row in value]) if is_records(value) else value
    return (
        isinstance(array, np.ndarray) and array.dtype.kind in "fV" and bool(array.size and not np.isfinite(array).any())
    )


def _try_out(program: Program, predictor: Predictor, example: Path | None) -> tuple[ModelInfo, float | None]:
    """Also gives the seconds for one run."""
    info, method = program._info, program.method()
    if (sample := find_sample(predictor, method, example, program._example)) is None:
        return info, None
    answer: Values = {}
    (cost,) = fastest(lambda: answer.update(predictor.run_validated(method.name, sample, method.output_names)))
    return replace(info, examples={method.name: sample}, only_nan=only_nan(answer)), cost


def _probe(
    program: Program, predictor: Predictor, settings: ModelSettings, sample: Values | None, cost: float | None
) -> Batcher:
    collator, probe = Collator(method := program.method()), None
    if method.keeps_state:
        return Batcher(collator, False, "each session runs on a clone of its own")
    if method.is_for_its_task and program._batching:
        return Batcher(collator, False, program._batching.reason)
    if sample is not None and cost is not None:
        probe = Probe(program, predictor, collator, sample, cost)
        collator.row_axes = probe.row_axes()
    if reason := "batching is set to off" if settings.batching == "off" else collator.obstacle():
        return Batcher(collator, False, reason)
    if (known := program._batching) and (known.is_safe or settings.batching == "auto" or not known.can_be_forced):
        batcher = Batcher(collator, known.is_safe, known.reason)
        batcher.pays = known.is_safe
    elif probe is None:
        return unproven(collator, settings.batching, "no made-up input ran; add an example file")
    else:
        batcher = probe.batcher(settings.batching, settings.max_batch)
    if probe and batcher.enabled and program.bounded_cost:
        batcher.cost_of_more = probe.cost_of_more()
    return batcher
