"""Sends a model's requests to its default version, and a share of them to a canary or a shadow too."""

import asyncio
from functools import partial
from time import perf_counter

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import (
    DeadlineExceededError,
    InvalidInputError,
    ModelpoolError,
    OverloadedError,
    TooLargeError,
)
from modelpool.runtime.core.job import AwaitedJob, Job, Outcome, Part
from modelpool.runtime.core.servable import Servable, ServableHandle, run_job
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.values import size_of
from modelpool.runtime.releases.comparison import differences
from modelpool.runtime.releases.experiment import Experiment, Route

_MOST_SHADOWS, _MOST_SHADOW_BYTES = 64, 64 * 2**20
_QUICK_TO_COMPARE = 64 * 1024


class Router(Servable):
    """It owns neither version. The caller leases the default, and the router leases the candidate for each job."""

    def __init__(self, default: ServableHandle, experiment: Experiment, scheduler: Scheduler) -> None:
        self.default, self.experiment, self.info = default, experiment, default.info
        self._scheduler = scheduler
        self._in_hand: dict[Job, tuple[Part, ServableHandle]] = {}
        self._shadows: dict[asyncio.Task[None], int] = {}

    def picks(self, routing_key: bytes | None) -> bool:
        """Whether a request is one of the candidate's share. A shadow passes it over if the server is busy."""
        experiment = self.experiment
        if experiment.is_canary:
            return experiment.picks(routing_key)
        if (is_picked := experiment.picks()) and not self._scheduler.has_spare_capacity():
            experiment.skipped += 1
            return False
        return is_picked

    def merge_limit(self, method: MethodSpec, is_picked: bool = False) -> int:
        """Picked requests are merged only for a canary that takes them just as the default does."""
        default, candidate = self.default, self.experiment.candidate
        limit = 0 if default.info.handler else default.servable.merge_limit(method)
        if not is_picked:
            return limit
        if candidate is None or candidate.info.handler or not self.experiment.is_canary:
            return 0
        own = candidate.info.default
        is_alike = method is default.info.default and (own.inputs, own.outputs) == (method.inputs, method.outputs)
        return min(limit, candidate.servable.merge_limit(own)) if is_alike else 0

    def submit(self, job: Job) -> bool:
        job.queued_at, experiment = perf_counter(), self.experiment
        usual = Route(self.default, self.default.info.methods[job.method], job.inputs)
        if experiment.is_canary and job.is_picked and (canary := experiment.fit(usual)):
            try:
                self._send(job, canary, usual)
            except ModelpoolError as error:
                if job.parts:
                    raise
                self._send(job, usual, usual, error)
        else:
            self._send(job, usual, usual)
        return job in self._in_hand

    def cancel(self, job: Job) -> None:
        if job in self._in_hand:
            part, version = self._in_hand.pop(job)
            version.servable.cancel(part)
            version.release()
            if perf_counter() >= job.deadline - 1e-3:  # and not because the caller left; a timer may be that early
                for _ in range(job.requests):
                    self._count_failure(version, DeadlineExceededError())

    def close(self) -> None:
        pass

    def _send(self, job: Job, route: Route, usual: Route, canarys_error: Exception | None = None) -> None:
        part = Part(job, route.inputs, partial(self._end, job, usual, canarys_error))
        part.method, part.admitted = route.method.name, job.admitted
        part.outputs = route.method.select_outputs(job.asked_outputs)
        self._in_hand[job], job.served_by = (part, route.version.lease()), route.version
        try:
            route.version.servable.submit(part)
        except BaseException:
            self._in_hand.pop(job)[1].release()
            raise

    def _end(self, job: Job, usual: Route, canarys_error: Exception | None, part: Part, outcome: Outcome) -> None:
        version, experiment = self._in_hand.pop(job)[1], self.experiment
        version.release()
        is_canary = version is not self.default
        may_run_again = isinstance(outcome, Exception) and not isinstance(outcome, DeadlineExceededError)
        may_run_again &= not (job.stream and job.stream.has_begun)
        if may_run_again and job.parts:  # its requests come again, and are counted then
            job.finish(outcome)
            return
        if is_canary and isinstance(outcome, Exception) and may_run_again:
            try:
                self._send(job, usual, usual, outcome)
                return
            except ModelpoolError as error:
                version, outcome = self.default, error
        part.report_to(job)
        job.method, job.inputs, job.outputs = part.method, part.inputs, part.outputs
        job.finish(outcome)
        if isinstance(outcome, Exception):
            for _ in range(job.requests):
                self._count_failure(version, outcome)
        elif experiment.is_canary:
            if canarys_error:  # only now is it known that the request was sound
                experiment.count_failure(canarys_error)
            experiment.answered += is_canary * job.requests
            experiment.latencies["candidate" if is_canary else "default"].append(job.ended_at - job.started_at)
        elif job.is_picked and not job.traced and not usual.method.streams:
            self._shadow(job, usual, outcome)

    def _count_failure(self, version: ServableHandle, error: Exception) -> None:
        if version is not self.default:
            self.experiment.count_failure(error)
        elif not isinstance(error, InvalidInputError | TooLargeError | OverloadedError):
            self.experiment.default_failed += 1

    def _shadow(self, job: Job, usual: Route, answer: Values) -> None:
        """Runs an answered request on the candidate too, if there is capacity to spare."""
        size = size_of(usual.inputs) + size_of(answer)
        is_full = len(self._shadows) >= _MOST_SHADOWS or size + sum(self._shadows.values()) > _MOST_SHADOW_BYTES
        if (self._shadows and is_full) or not self._scheduler.has_spare_capacity():
            self.experiment.skipped += 1
        elif route := self.experiment.fit(usual):
            route.version.lease()
            self._shadows[task := asyncio.create_task(self._compare(job, answer, route, size))] = size
            task.add_done_callback(self._shadows.pop)

    async def _compare(self, job: Job, answer: Values, route: Route, size: int) -> None:
        experiment, method = self.experiment, route.method
        outputs = method.select_outputs([name for name in job.outputs if name in method.output_names])
        again = AwaitedJob(method.name, route.inputs, outputs, perf_counter() + route.version.limits.timeout)
        again.spare, again.options = True, job.options
        try:
            compare = partial(differences, answer, await run_job(route.version.servable, again))
        except OverloadedError:
            experiment.skipped += 1
        except Exception as error:  # noqa: BLE001 - it is the candidate's failure, and is reported as that
            experiment.count_failure(error)
        else:
            experiment.latencies["default"].append(job.ended_at - job.started_at)
            experiment.latencies["candidate"].append(again.ended_at - again.started_at)
            found = compare() if size <= _QUICK_TO_COMPARE else await self._scheduler.compute(compare)
            experiment.comparison.add(job.id.decode(), found)
        finally:
            route.version.release()
