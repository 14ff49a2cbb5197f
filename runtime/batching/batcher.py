"""Runs a batch so that each member gets what it would have got alone."""

import logging
import random
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from time import perf_counter

from modelpool.runtime.batching.collator import Collator, MixedRowsError, NotMergeableError, check_rows
from modelpool.runtime.core.errors import DeadlineExceededError, InvalidInputError, ModelpoolError, quote
from modelpool.runtime.core.job import Job, Outcome
from modelpool.runtime.core.sameness import same
from modelpool.runtime.core.specs import UNSEEN, Values
from modelpool.runtime.core.values import converted
from modelpool.runtime.library.predictor import Predictor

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
        self.cost_of_more: float | None = None
        """The seconds that each further request adds to a batch, if that was measured."""
        self.batches = 0
        self._credit = 0.0
        """Seconds that rechecks may take. Batches earn them, for as long as the model serves."""

    def run(self, predictor: Predictor, jobs: Sequence[Job], cancelled: Container[Job]) -> Sequence[Outcome]:
        outputs = self.engine_outputs(jobs[0])
        if (len(jobs) > 1 or jobs[0].parts) and self.enabled and jobs[0].key is not None:
            with suppress(InvalidInputError):  # some member's numbers don't convert
                stacked = (
                    self.collator.join([job.inputs for job in jobs]) if len(jobs) > 1 else converted(jobs[0].inputs)
                )
                rows = [count for job in jobs for count in job.parts or [job.rows]]
                if answer := self._run_stacked(
                    predictor, stacked, outputs, rows, lambda: all(job in cancelled for job in jobs)
                ):
                    return (
                        self.collator.split(answer, [job.rows for job in jobs], stacked) if len(jobs) > 1 else [answer]
                    )
        return [_run_alone(predictor, job, outputs, cancelled) for job in jobs]

    def engine_outputs(self, job: Job) -> Sequence[str]:
        return (*job.outputs, UNSEEN) if self.collator.method.categorical else job.outputs

    def _run_stacked(
        self,
        predictor: Predictor,
        stacked: Values,
        outputs: Sequence[str],
        rows: list[int],
        was_stopped: Callable[[], bool],
    ) -> Values | None:
        """The outputs for all the members, or None if they must run one at a time."""
        started, method = perf_counter(), self.collator.method.name
        try:
            together = predictor.run_validated(method, stacked, outputs)
            check_rows(together, sum(rows))
            self.batches += 1
            self._credit += _SHARE_FOR_RECHECKS * (perf_counter() - started)
            if self._credit > 0 or self.batches <= _BATCHES_ALWAYS_RECHECKED:
                self._recheck(predictor, stacked, outputs, rows, together)
        except MixedRowsError as error:
            if not was_stopped():
                self.enabled, self.pays, self.reason = False, False, f"in a live batch, {error}"
                logger.warning("batching turned off: %s", self.reason)
        except ModelpoolError:
            pass
        else:
            return together
        return None

    def _recheck(
        self, predictor: Predictor, stacked: Values, outputs: Sequence[str], rows: list[int], together: Values
    ) -> None:
        started = perf_counter()
        members = zip(*(self.collator.split(values, rows, stacked) for values in (stacked, together)), strict=True)
        for inputs, batched in random.sample([*members], _MEMBERS_RECHECKED):
            try:
                check_same([batched], [predictor.run_validated(self.collator.method.name, inputs, outputs)])
            except InvalidInputError:
                raise MixedRowsError("a request that fails alone got an answer") from None
        self._credit = min(0, self._credit - (perf_counter() - started))


def check_same(together: Sequence[Values], alone: Sequence[Values]) -> None:
    for batched, single in zip(together, alone, strict=True):
        for name, value in single.items():
            if not same(batched[name], value):
                raise MixedRowsError(f"output {quote(name)} changed when rows ran together")


def _run_alone(predictor: Predictor, job: Job, outputs: Sequence[str], cancelled: Container[Job]) -> Outcome:
    if job in cancelled:
        return DeadlineExceededError("the caller has left")
    if job.parts:
        return NotMergeableError()
    try:
        return predictor.run_validated(job.method, job.engine_inputs(), outputs)
    except ModelpoolError as error:
        return error.with_traceback(None)
