"""A Servable whose main method is made of steps."""

from abc import abstractmethod
from functools import partial
from time import perf_counter
from typing import Any

from modelpool.runtime.batching.collator import count_rows
from modelpool.runtime.core.errors import InvalidInputError, quote, unknown
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import converted
from modelpool.runtime.pipeline.run import JobRunner, Part


class Composite(Servable):
    own_method: MethodSpec
    own_example: Values | None = None

    def __init__(self, runner: JobRunner) -> None:
        super().__init__()
        self._runner = runner
        self._in_hand: dict[Job, Part] = {}

    def example(self, method: MethodSpec) -> Values | None:
        return self.own_example

    @property
    def depth(self) -> int:
        return max(0, len(self._in_hand) - 1)

    def check_room(self) -> None:
        if len(self._in_hand) > self.max_queue:
            raise self._queue_is_full()

    def submit(self, job: Job) -> bool:
        if not job.admitted:
            self.check_room()
        part = Part(job, converted(job.inputs), partial(self._end, job))
        job.queued_at, self._in_hand[job] = perf_counter(), part
        try:
            self._runner.submit(part)
        except BaseException:
            self._in_hand.pop(job, None)
            raise
        return job in self._in_hand

    def cancel(self, job: Job) -> None:
        if part := self._in_hand.pop(job, None):
            self._runner.cancel(part)

    def rows_first(self, job: Job, outputs: Values) -> Values:
        rows = count_rows({name: one for name, one in job.inputs.items() if getattr(one, "shape", None)})
        for name, value in outputs.items() if rows else ():
            if (len(value),) != (rows,) if isinstance(value, list) else getattr(value, "shape", ())[:1] != (rows,):
                raise InvalidInputError(
                    f'output {quote(name)} doesn\'t have a value for each row, so send "inputs" in place of a table'
                )
        return outputs

    @abstractmethod
    def _answer(self, job: Job, values: Values) -> Values:
        """All the outputs, from the values that the steps gave."""

    def _describe_alone(self, clones: int, threads: int, reason: str) -> dict[str, Any]:
        """For one that has no model of its own."""
        pool = {"clones": clones, "threads": threads, "isolated": bool(clones), "batching_reason": reason}
        pool |= {"shared_weights": False, "batching": False, "inline": False, "cost_ms": None, "queued": self.depth}
        pool |= {"runs": self.stats.batch_size.count, "largest_batch": self.stats.largest_batch}
        load: dict[str, Any] = {"verification": "minimal", "precision": "float32", "tuning": None, "phases_ms": {}}
        return {"pool": pool, "load": load, "properties": {}}

    def _end(self, job: Job, part: Part, outcome: Outcome) -> None:
        del self._in_hand[job]
        job.started_at, job.ended_at, job.profile, job.notes = part.started_at, part.ended_at, part.profile, part.notes
        job.steps = part.steps
        if not isinstance(outcome, Exception):
            outcome = self._answer(job, outcome)
            if job.outputs and (lost := [name for name in job.outputs if name not in outcome]):
                outcome = InvalidInputError(unknown("output", lost[0], outcome))
            elif job.outputs:
                outcome = {name: outcome[name] for name in job.outputs}
        job.finish(outcome)

    def _count(self, job: Job) -> None:
        job.rows = count_rows(job.inputs) or 1
        self.stats.count_run([job], [job])
