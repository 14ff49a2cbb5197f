"""Feeds requests to a Taker a few rows at a time and in turns, so that a large one neither floods nor starves."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from modelpool.runtime.job import Job, Outcome
from modelpool.runtime.pipeline.flight import Part, Taker
from modelpool.runtime.rows import join_rows, naming_the_row, split_rows
from modelpool.runtime.specs import MethodSpec, Values
from modelpool.runtime.tracing import Profile, Span

_WEIGHT_FOR_A_CLONE = 1000
"""Of one request's rows in hand. It fills a batch with short texts, and delays another caller by a run or two."""


class _Request:
    def __init__(self, job: Job, weigh: Callable[[Values], int]) -> None:
        self.job, self.rows = job, split_rows(job.inputs)
        self.weights = [*map(weigh, self.rows)]
        # The heaviest start first, and rows of like length meet in the queue.
        self.unstarted = sorted(range(len(self.rows)), key=self.weights.__getitem__)
        self.in_hand: dict[Part, int] = {}
        self.weight_in_hand = 0
        self.answers: list[Values] = [{}] * len(self.rows)
        self.traced: Part | None = None


class ByRow:
    """A Taker. `notes` are values of the rows that go to the job's notes, not to its outputs."""

    def __init__(
        self,
        taker: Taker,
        method: MethodSpec,
        notes: Sequence[str],
        weigh: Callable[[Values], int],
        clones: int,
        max_batch: int,
    ) -> None:
        self._taker, self._method, self._notes, self._weigh, self._clones = taker, method, notes, weigh, clones
        self._free = (clones + 1) * max_batch
        self._requests: dict[Job, _Request] = {}
        self._turns: dict[_Request, None] = {}  # an ordered set
        self._is_feeding = False

    def submit(self, job: Job) -> None:
        self._requests[job] = request = _Request(job, self._weigh)
        job.queued_at = job.started_at = perf_counter()
        self._go_on(request)

    def withdraw(self, job: Job) -> None:
        if request := self._requests.pop(job, None):
            self._turns.pop(request, None)
            request.unstarted.clear()
            self._free += len(request.in_hand)
            while request.in_hand:
                self._taker.withdraw(request.in_hand.popitem()[0])
            self._feed()

    def _go_on(self, request: _Request) -> None:
        if not request.unstarted and not request.in_hand:
            self._answer(request)
        elif self._wants_more(request):
            self._turns[request] = None
        self._feed()

    def _wants_more(self, request: _Request) -> bool:
        if not request.unstarted or (request.traced and not request.traced.ended_at):
            return False
        return len(request.in_hand) <= self._clones or request.weight_in_hand < self._clones * _WEIGHT_FOR_A_CLONE

    def _feed(self) -> None:
        if self._is_feeding:  # a row that fails at once comes back here
            return
        self._is_feeding = True
        while self._free and self._turns:
            del self._turns[request := next(iter(self._turns))]
            index = request.unstarted.pop()
            part = Part(request.job, request.rows[index], partial(self._take, request))
            # Tracing a run is slow, so only the heaviest row is traced, by itself.
            part.traced = request.job.traced and request.traced is None
            request.traced = part if part.traced else request.traced
            request.in_hand[part] = index
            request.weight_in_hand += request.weights[index]
            self._free -= 1
            if self._wants_more(request):
                self._turns[request] = None
            self._taker.submit(part)
        self._is_feeding = False

    def _take(self, request: _Request, part: Part, outcome: Outcome) -> None:
        job, index = request.job, request.in_hand.pop(part)
        request.weight_in_hand -= request.weights[index]
        self._free += 1
        if isinstance(outcome, Exception):
            self.withdraw(job)
            job.ended_at = perf_counter()
            job.finish(naming_the_row(outcome, index, len(request.rows)))
        else:
            request.answers[index] = {name: outcome[name] for name in (*job.outputs, *self._notes)}
            self._go_on(request)

    def _answer(self, request: _Request) -> None:
        del self._requests[job := request.job]
        job.ended_at, job.profile = perf_counter(), Profile([], 0) if job.traced else None
        if request.answers:
            job.notes = join_rows(self._method, request.answers, self._notes)
        if (first := request.traced) and first.profile:
            rest = [Span("other rows", Profile([], (job.ended_at - first.ended_at) * 1e6), (0,))]
            job.profile = Profile.of_steps([Span("", first.profile), *rest[: len(request.rows) - 1]])
        job.finish(join_rows(self._method, request.answers, job.outputs))
