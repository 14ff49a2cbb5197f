"""Runs a batch so that each member gets what it would have got alone."""

import logging
import random
from collections.abc import Container, Sequence
from time import perf_counter

from modelpool.runtime.errors import DeadlineExceededError, InvalidInputError, ModelpoolError, quote
from modelpool.runtime.job import Job, Outcome
from modelpool.runtime.pool.collator import Collator, MixedRowsError
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.sameness import same
from modelpool.runtime.specs import Values
from modelpool.runtime.values import converted

logger = logging.getLogger(__name__)

_BATCHES_ALWAYS_RECHECKED = 3
_SHARE_FOR_RECHECKS = 0.008
_MEMBERS_RECHECKED = 2  # so that one of them is not the caller whose values do the harm


class Batcher:
    """Whether one method is batched, and why. Any thread may call `run`, each with its own predictor."""

    def __init__(self, collator: Collator, enabled: bool, reason: str, proven: bool = True) -> None:
        self.collator = collator
        self.enabled = enabled
        self.reason = reason
        self.proven = proven
        self.pays = False
        """Whether batches were measured to be faster."""
        self.batches = 0
        self._credit = 0.0
        """Seconds that rechecks may take. Batches earn them, for as long as the model serves."""

    def run(self, predictor: Predictor, jobs: Sequence[Job], withdrawn: Container[Job]) -> list[Outcome]:
        if len(jobs) == 1 or not self.enabled:
            return [_run_alone(predictor, job, withdrawn) for job in jobs]
        try:
            started = perf_counter()
            joined = self.collator.join([job.inputs for job in jobs])
            outputs = predictor.run_validated(jobs[0].method, joined, jobs[0].outputs)
            together = self.collator.split(outputs, [job.rows for job in jobs])
            self.batches += 1
            self._credit += _SHARE_FOR_RECHECKS * (perf_counter() - started)
            if self._credit > 0 or self.batches <= _BATCHES_ALWAYS_RECHECKED:
                self._recheck(predictor, jobs, together, withdrawn)
        except MixedRowsError as error:
            self.enabled, self.pays, self.reason = False, False, f"in a live batch, {error}"
            logger.warning("batching turned off: %s", self.reason)
        except ModelpoolError:
            pass
        else:
            return list(together)
        return [_run_alone(predictor, job, withdrawn) for job in jobs]

    def _recheck(
        self, predictor: Predictor, jobs: Sequence[Job], together: list[Values], withdrawn: Container[Job]
    ) -> None:
        started = perf_counter()
        for job, batched in random.sample([*zip(jobs, together, strict=True)], _MEMBERS_RECHECKED):
            alone = _run_alone(predictor, job, withdrawn)
            if isinstance(alone, dict):
                check_same([batched], [alone])
            elif isinstance(alone, InvalidInputError) and job not in withdrawn:
                raise MixedRowsError("a request that fails alone got an answer")
        self._credit = min(0, self._credit - (perf_counter() - started))


def check_same(together: Sequence[Values], alone: Sequence[Values]) -> None:
    for batched, single in zip(together, alone, strict=True):
        for name, value in single.items():
            if not same(batched[name], value):
                raise MixedRowsError(f"output {quote(name)} changed when rows ran together")


def _run_alone(predictor: Predictor, job: Job, withdrawn: Container[Job]) -> Outcome:
    if job in withdrawn:
        return DeadlineExceededError("the caller has left")
    try:
        return predictor.run_validated(job.method, converted(job.inputs), job.outputs)
    except ModelpoolError as error:
        return error.with_traceback(None)
