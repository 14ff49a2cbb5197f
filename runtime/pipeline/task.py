"""A text or image task, wired around a Pool."""

from modelpool.runtime.batching.padding import prove_padding
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import Values
from modelpool.runtime.pipeline.by_row import ByRow
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.function import Function
from modelpool.runtime.pipeline.run import Step, Steps, picking
from modelpool.runtime.tasks.local import info_with_task
from modelpool.runtime.tasks.task import Task

_QUICK_WEIGHT = 1500  # characters, which take under a millisecond to tokenise
_PROBE_TEXTS = (
    "a",
    "Rain.",
    "Stocks fell by 3% in Zürich.",
    "A cat sat on the mat, and nobody minded the rain at all.",
)


def with_task(pool: Pool, task: Task, scheduler: Scheduler) -> Servable:
    """It blocks while it tries whether texts can be padded."""
    front, forward = task.front, task.forward
    if front.padding is not None:
        rows = [task.model_inputs(_row_of(task, text), {"truncate": True}) for text in _PROBE_TEXTS]
        pool.pad_with(prove_padding(pool.program, pool.batcher, front.padding, rows, task.output))
    models_own = picking({spec.name: spec.name for spec in forward.required_inputs})
    steps = Steps(
        Step(front.stage, Function(front, scheduler, lambda row: front.weight(row) <= _QUICK_WEIGHT)),
        Step("run", pool, (0,), forward.name, (task.output,), models_own, pads=front.padding is not None),
        Step(task.back.stage, Function(task.finish, scheduler), (1,)),
    )
    by_row = ByRow(steps, task.method, front.notes, front.weight, pool.clones, pool.max_batch)
    return Composite(info_with_task(pool.info, task), pool.limits, by_row, [pool])


def _row_of(task: Task, text: str) -> Values:
    row = task.front.example()
    row[[*row][-1]][0] = text
    return row
