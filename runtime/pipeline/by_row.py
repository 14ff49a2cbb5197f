"""Feeds requests to a JobRunner a few rows at a time, so that a large one starves no other."""

from functools import partial
from itertools import cycle
from time import perf_counter

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.job import Job, Outcome, Part
from modelpool.runtime.core.rows import join_rows, naming_the_row, split_rows
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.runtime.core.tracing import Profile, Span
from modelpool.runtime.pipeline.run import JobRunner
from modelpool.runtime.tasks.task import Preprocessor

_WEIGHT_FOR_A_CLONE = 2000  # enough to fill a batch with short texts, and it delays a new caller by a few runs


class _Request:
    def __init__(self, job: Job, method: MethodSpec, front: Preprocessor) -> None:
        self.job, self.rows = job, split_rows(method, job.inputs)
        self.weights = [*map(front.weight, self.rows)]
        # The heaviest start first, and rows of like length meet in the queue.
        self.unstarted = sorted(range(len(self.rows)), key=self.weights.__getitem__)
        self.in_hand: dict[Part, int] = {}
        self.answers: list[Values] = [{}] * len(self.rows)
        self.first: Part | None = None


class ByRow:
    """A JobRunner. The preprocessor says what a row is, how much it weighs, and which of its values are notes.

    A request's first row starts at once. Later rows wait for room, which goes in turns to the oldest request and to
    the one that is nearest its end. Sharing it among all would make every large request late together.
    """

    def __init__(self, runner: JobRunner, method: MethodSpec, front: Preprocessor, clones: int, max_batch: int) -> None:
        self._runner, self._method, self._front, self._notes = runner, method, front, front.notes
        self._clones, self._most_rows = clones, (clones + 1) * max_batch
        self._requests: dict[Job, _Request] = {}
        self._new: dict[_Request, None] = {}  # ordered sets
        self._begun: dict[_Request, None] = {}
        self._first_rows: set[Part] = set()
        self._later_rows: dict[Part, int] = {}
        self._is_the_oldests_turn = cycle([True, False])
        self._is_feeding = False

    def submit(self, job: Job) -> None:
        request = _Request(job, self._method, self._front)
        if job.stream and len(request.rows) != 1:
            raise InvalidInputError(f"a stream takes one row, got {len(request.rows)}; send a request for each")
        self._requests[job] = request
        job.queued_at = job.started_at = perf_counter()
        if request.rows:
            self._new[request] = None
            self._feed()
        else:
            self._answer(request)

    def cancel(self, job: Job) -> None:
        if request := self._requests.pop(job, None):
            request.first = None
            self._new.pop(request, None)
            self._begun.pop(request, None)
            for part in list(request.in_hand):
                self._let_go(request, part)
                self._runner.cancel(part)
            self._feed()

    def _feed(self) -> None:
        if self._is_feeding:  # a row that ends at once comes back here
            return
        self._is_feeding = True
        while request := self._next_request():
            index = request.unstarted.pop()
            request.in_hand[part := Part(request.job, request.rows[index], partial(self._take, request))] = index
            if request.first is None:
                request.first = part
                del self._new[request]
                self._first_rows.add(part)
            else:
                part.traced = False  # tracing is slow, so only the first row is traced, and runs by itself
                self._later_rows[part] = request.weights[index]
            if request.unstarted and not part.traced:
                self._begun[request] = None
            else:
                self._begun.pop(request, None)
            self._runner.submit(part)
        self._is_feeding = False

    def _next_request(self) -> _Request | None:
        if self._new and len(self._first_rows) < self._most_rows:
            return next(iter(self._new))
        if not self._begun or (count := len(self._later_rows)) >= self._most_rows:
            return None
        if count >= 2 * self._clones and sum(self._later_rows.values()) >= self._clones * _WEIGHT_FOR_A_CLONE:
            return None
        if next(self._is_the_oldests_turn):
            return next(iter(self._begun))
        return min(self._begun, key=lambda request: len(request.unstarted))

    def _let_go(self, request: _Request, part: Part) -> int:
        self._first_rows.discard(part)
        self._later_rows.pop(part, None)
        return request.in_hand.pop(part)

    def _take(self, request: _Request, part: Part, outcome: Outcome) -> None:
        job, index = request.job, self._let_go(request, part)
        if isinstance(outcome, Exception):
            self.cancel(job)
            job.ended_at = perf_counter()
            job.finish(naming_the_row(outcome, index, len(request.rows)))
            return
        request.answers[index] = {name: outcome[name] for name in (*job.outputs, *self._notes)}
        if request.unstarted:
            self._begun[request] = None
        elif not request.in_hand:
            self._answer(request)
        self._feed()

    def _answer(self, request: _Request) -> None:
        del self._requests[job := request.job]
        job.ended_at, job.profile = perf_counter(), Profile([], 0) if job.traced else None
        if request.answers:
            job.notes = join_rows(self._method, request.answers, self._notes)
        first, request.first = request.first, None  # which refers back to the request, and would keep us all alive
        if first and first.profile:
            remark = f"The operators are those of the longest of {len(request.rows)} rows."
            rest = [Span("other rows", Profile([], (job.ended_at - first.ended_at) * 1e6, remarks=[remark]), (0,))]
            job.profile = Profile.of_steps([Span("", first.profile), *rest[: len(request.rows) - 1]])
        job.finish(join_rows(self._method, request.answers, job.outputs))
