"""Jobs on their way through one clone."""

from collections.abc import Sequence
from time import perf_counter

from modelpool.runtime.batching.batcher import Batcher
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.tracing import Profile
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.program import Program


class Batch:
    """`run` is for any thread. It changes no job: the pool hands out the results afterwards, on the event loop."""

    profile: Profile | None = None
    started_at = ended_at = 0.0

    def __init__(self, jobs: list[Job], batcher: Batcher, program: Program, predictor: Predictor | None) -> None:
        """With no predictor, `run` makes one."""
        self.jobs = jobs
        self.predictor = predictor
        self.outcomes: Sequence[Outcome] = []
        self.cancelled: set[Job] = set()
        self._batcher = batcher
        self._program = program

    def run(self) -> None:
        self.started_at, first = perf_counter(), self.jobs[0]
        try:
            self.predictor = predictor = self.predictor or self._program.predictor()
            if first.traced and not self.cancelled:
                wanted = self._batcher.engine_outputs(first)
                outputs, self.profile = predictor.trace_validated(first.method, first.engine_inputs(), wanted)
                self.outcomes = [outputs]
            else:
                self.outcomes = self._batcher.run(predictor, self.jobs, self.cancelled)
        except Exception as error:  # noqa: BLE001 - handed to the callers
            self.outcomes = [error] * len(self.jobs)
        self.ended_at = perf_counter()

    def is_waiting(self) -> bool:
        return self.predictor is not None and self.predictor.is_waiting()

    def discard(self, job: Job) -> bool:
        """Returns whether the job was still wanted. Once none is, the run is stopped if the engine can."""
        if job in self.cancelled or job not in self.jobs:
            return False
        self.cancelled.add(job)
        if self.predictor is not None and len(self.cancelled) == len(self.jobs):
            self.predictor.interrupt()
        return True
