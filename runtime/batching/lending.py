"""A pool for an engine that keeps state of its own. Each session has a clone on loan."""

from modelpool.runtime.batching.batch import Batch
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.job import Job
from modelpool.runtime.library.predictor import Predictor


class LendingPool(Pool):
    def _enqueue(self, job: Job) -> bool:
        if self._keeps_state(job):
            job.own_state()
        return super()._enqueue(job)

    def _clone_for(self, job: Job) -> Predictor | None:
        if not self._keeps_state(job):
            return super()._clone_for(job)
        state = job.own_state()
        clone: Predictor = state.clone or self.program.predictor()
        state.clone, state.is_spoiled = clone, True
        return clone

    def _take_back(self, batch: Batch) -> None:
        if self._keeps_state(job := batch.jobs[0]) and batch.predictor:
            job.own_state().stage("clone", None, batch.predictor.state_bytes())
            batch.predictor = None
        super()._take_back(batch)

    def _keeps_state(self, job: Job) -> bool:
        return self.info.methods[job.method].keeps_state
