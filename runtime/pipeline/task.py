"""A task, wired around a Pool."""

from modelpool.runtime.batching.padding import prove_padding
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import Values
from modelpool.runtime.pipeline.by_row import ByRow
from modelpool.runtime.pipeline.composite import Composite
from modelpool.runtime.pipeline.fan_out import CONTEXT, RESULTS, RUNS, FanOut
from modelpool.runtime.pipeline.following import Following
from modelpool.runtime.pipeline.function import Function
from modelpool.runtime.pipeline.run import Step, Steps
from modelpool.runtime.tasks.local import info_with_task
from modelpool.runtime.tasks.task import Options, Task

_QUICK_WEIGHT = 1500  # characters, which take under a millisecond to tokenise
_QUICK_RUNS = 2
_PROBE_TEXTS = (
    "a",
    "Rain.",
    "Stocks fell by 3% in Zürich.",
    "A cat sat on the mat, and nobody minded the rain at all.",
)


def with_task(pool: Pool, task: Task, scheduler: Scheduler) -> Servable:
    """It blocks while it tries whether texts can be padded."""
    front, back = task.front, task.back
    if front.padding is not None:
        rows = [front(_row_of(task, text), {"truncate": True}).runs[0] for text in _PROBE_TEXTS]
        pool.pad_with(prove_padding(pool.program, pool.batcher, front.padding, rows, back.outputs))

    def prepare(row: Values, options: Options) -> Values:
        runs, context, notes = front(row, options)
        return {RUNS: runs, CONTEXT: context, **notes}

    def finish(values: Values, options: Options) -> Values:
        return back(values[RESULTS], values[CONTEXT], options)

    runner = Following(pool) if task.forward.streams else FanOut(pool, pool.clones)
    steps = Steps(
        Step(front.stage, Function(prepare, scheduler, lambda row: front.weight(row) <= _QUICK_WEIGHT)),
        Step("run", runner, (0,), task.forward.name, back.outputs, pads=front.padding is not None, streams=True),
        Step(back.stage, Function(finish, scheduler, lambda values: len(values[RESULTS]) <= _QUICK_RUNS), (1,)),
    )
    by_row = ByRow(steps, task.method, front, pool.clones, pool.max_batch)
    return Composite(info_with_task(pool.info, task), pool.limits, by_row, [pool])


def _row_of(task: Task, text: str) -> Values:
    row = task.front.example()
    row[task.method.required_inputs[-1].name][0] = text
    return row
