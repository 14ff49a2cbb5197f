"""Whether a version runs the int8 graph that tuning has kept beside it."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import warm_up
from modelpool.runtime.batching.watch import Watch, WatchedPool
from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.library.quantised import digests_of, made_up_noise, read_record
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.tasks.agreement import disagreement, is_judged_by_labels
from modelpool.runtime.tasks.task import Task

logger = logging.getLogger(__name__)

_MOST_NOISE_BESIDE_TUNINGS, _NEGLIGIBLE_NOISE = 4, 1e-6


def at_lower_precision(
    exact: Pool,
    task: Task | None,
    stored: StoredVersion,
    settings: ModelSettings,
    scheduler: Scheduler,
    options: LoadOptions,
) -> Pool:
    """A pool that owns the exact one, or else that one, with the reason. It blocks."""
    if (path := stored.manifest.quantised) is None:
        return exact
    try:
        if "precision" in stored.settings.model_fields_set or exact.program.precision != "float32":
            raise LoadError("the settings give a precision")
        if exact.program.engine != "onnxruntime" or settings.providers:
            raise LoadError("the settings ask for another engine or provider")
        record = read_record(path)
        if not {*record.made_from} & {*digests_of(stored.manifest, exact.program)}:
            raise LoadError("it was made from another model")
        if record.by_task and task is None:
            raise LoadError("it was judged by a task that the model no longer has")
        settings = settings.model_copy(update={"precision": "int8", "threads": exact.program.threads})
        pool = warm_up(stored.manifest, settings, scheduler, replace(options, quantised=path), WatchedPool)
        with ExitStack() as undo:
            undo.callback(pool.close)
            most_noise = _MOST_NOISE_BESIDE_TUNINGS * record.made_up_noise + _NEGLIGIBLE_NOISE
            if made_up_noise(pool.program, exact.program) > most_noise:
                raise LoadError("on this CPU its answers are further from the exact ones than they were in tuning")
            if pool.cost and exact.cost and pool.cost > exact.cost:
                raise LoadError("on this CPU it is slower")
            undo.pop_all()
    except ModelpoolError as error:
        exact.tuning = f"{path.name} is not used, since {error}"
        logger.warning("%s: %s", quote(stored.name), exact.tuning)
        return exact
    judge = task if record.by_task else None
    watch = Watch(
        stored.name,
        record.tolerance,
        lambda got, wanted: disagreement(judge, [got], [wanted])[0],
        is_judged_by_labels(judge),
    )
    assert isinstance(pool, WatchedPool)
    pool.watch(exact, watch)
    pool.tuning = f"int8 is in use; its error was {record.error:.2g} on {record.held_out} held-out samples"
    return pool
