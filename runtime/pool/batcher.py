"""Runs a batch so that each member gets what it would have got alone."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from modelpool.runtime.errors import DeadlineExceededError, ModelpoolError
from modelpool.runtime.pool.queue import Job
from modelpool.runtime.pool.stacking import MixedRowsError, check_same, split, stack
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.specs import Values

logger = logging.getLogger(__name__)

Outcome = Values | Exception
# Live batches that are also run one request at a time, by their number: a few early, then ever more rarely.
_RECHECKED = frozenset({1, 2, 3, *(10**power for power in range(2, 12))})


@dataclass
class Batcher:
    """Whether one method is batched, and why. Any thread may call `run`, each with its own predictor."""

    enabled: bool
    reason: str
    proven: bool = True
    batches: int = 0

    def run(self, predictor: Predictor, jobs: Sequence[Job]) -> list[Outcome]:
        if len(jobs) == 1 or not self.enabled:
            return _run_singly(predictor, jobs)
        try:
            stacked = stack([job.inputs for job in jobs])
            outputs = predictor.run_validated(jobs[0].method, stacked, jobs[0].outputs)
            together = split(outputs, [job.rows for job in jobs])
        except MixedRowsError as error:
            self._turn_off(error)
            return _run_singly(predictor, jobs)
        except ModelpoolError:
            return _run_singly(predictor, jobs)
        self.batches += 1
        return self._recheck(predictor, jobs, together) if self.batches in _RECHECKED else list(together)

    def _recheck(self, predictor: Predictor, jobs: Sequence[Job], together: list[Values]) -> list[Outcome]:
        alone = _run_singly(predictor, jobs)
        try:
            for batched, single in zip(together, alone, strict=True):
                if isinstance(single, dict):
                    check_same([batched], [single])
        except MixedRowsError as error:
            self._turn_off(error)
        return alone

    def _turn_off(self, error: MixedRowsError) -> None:
        self.enabled, self.reason = False, f"in a live batch, {error}"
        logger.warning("batching turned off: %s", self.reason)


def _run_singly(predictor: Predictor, jobs: Sequence[Job]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for job in jobs:
        if job.answer.done():
            outcomes.append(DeadlineExceededError("the caller has left"))
            continue
        try:
            if job.traced:
                outputs, job.profile = predictor.trace_validated(job.method, job.inputs, job.outputs)
            else:
                outputs = predictor.run_validated(job.method, job.inputs, job.outputs)
            outcomes.append(outputs)
        except ModelpoolError as error:
            outcomes.append(error.with_traceback(None))
    return outcomes
