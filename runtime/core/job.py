"""One request for a Servable to run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from modelpool.runtime.core.errors import ConflictError
from modelpool.runtime.core.specs import PARAMS, Values
from modelpool.runtime.core.state import State
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.core.values import converted

if TYPE_CHECKING:
    from modelpool.runtime.core.servable import ServableHandle

Outcome: TypeAlias = Values | Exception
EndedCall: TypeAlias = tuple[float, Outcome, float, Mapping[str, float]]
"""A handler's work for one request: when it began, its outcome, when it ended, and when each of its steps ended."""


class EndedStep(NamedTuple):
    name: str
    queued_at: float
    ended_at: float
    profile: Profile | None
    steps: Sequence["EndedStep"]


class Stream(ABC):
    """Takes a job's results as they come. Only the event loop's thread calls it."""

    has_begun = False

    @abstractmethod
    def put(self, result: Values) -> None:
        """It doesn't raise, but it may cancel the job."""

    def when_ready(self, resume: Callable[[], None]) -> None:
        """Calls back once the reader has room for another result, which may be at once."""
        resume()


class Job(ABC):
    """Only the event loop's thread changes it. Times are `time.perf_counter()` seconds."""

    method: str
    inputs: Values
    """Their names and shapes fit the method. Their numbers may still be `Unconverted`."""
    outputs: tuple[str, ...]
    deadline: float
    traced = False
    warm_ups: list[tuple[float, float]] | None = None
    """When tracing itself held a CPU. All the parts of a traced request share one list."""
    spare = False
    """Whether it runs only while its Servable has nothing else to do, and gives way when it has."""
    admitted = False
    """Whether it is a part of a request that has been let in, so that a full queue doesn't refuse it."""
    pads = False
    """Whether its inputs are one row of a tokeniser's, which may be padded."""
    options: Mapping[str, Any] = {}
    """What it asks of a task, such as `truncate`, or of an MLflow model: `params`."""
    leases: Mapping[Any, Any] | None = None
    """Within a pipeline, the version of each member that the whole request sees."""
    stream: Stream | None = None
    """For a method that streams. Without one, a handler that yields is stopped at its first result."""
    state: State | None = None
    """Its session's."""
    id = b""
    asked_outputs: Sequence[str] | None = None
    is_picked = False
    """These three are for a router, whose `picks` gives the last."""
    parts: Sequence[int] = ()
    """If it is merged from several requests, the rows of each. See `Servable.merge_limit`."""
    requests = 1
    """How many it stands for."""

    # The Servable fills in the rest.
    served_by: "ServableHandle | None" = None
    """The version that a router chose."""
    key: Hashable = None
    """Jobs with equal keys can share a run. None runs alone."""
    rows = 0
    size = 0
    queued_at = started_at = ended_at = 0.0
    profile: Profile | None = None
    steps: Sequence[EndedStep] = ()
    """For one that is made of steps."""
    notes: Mapping[str, Any] = {}
    """What the reply should mention beside the outputs, such as which rows were truncated, or had unseen values."""

    def engine_inputs(self) -> Values:
        """For a run of its own."""
        inputs = converted(self.inputs)
        return inputs | {PARAMS: self.options["params"]} if "params" in self.options else inputs

    def own_state(self) -> State:
        if self.state is None:
            raise ConflictError(
                "the model keeps state between requests, so each needs a session; "
                'open one with POST /models/NAME/sessions, and send its id as "session"'
            )
        return self.state

    def note_times(self, call: EndedCall) -> None:
        self.started_at, _, self.ended_at, ends = call
        if self.traced:
            taken = (self.ended_at - self.started_at) * 1e6
            step = Operator(f"Python: {self.method}", self.method, None, 0, taken, preferred_compute_unit="cpu")
            self.profile = Profile([step], taken, remarks=["Each of a handler's functions is timed as a whole."])
        starts = self.started_at, *ends.values()
        self.steps = [EndedStep(name, start, ends[name], None, ()) for name, start in zip(ends, starts, strict=False)]

    @abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """Called once, on the event loop, unless the job is cancelled first. It must not raise."""

    def finish_parts(self, ended: Sequence[EndedCall], begun: int) -> None:
        """A handler calls this in place of `finish` for a merged job, and again while one of its calls is slow.

        `ended` has all the calls that have ended so far. Only the first `begun` requests run; the rest never will.
        """
        raise NotImplementedError


class AwaitedJob(Job):
    def __init__(self, method: str, inputs: Values, outputs: tuple[str, ...], deadline: float) -> None:
        self.method, self.inputs, self.outputs, self.deadline = method, inputs, outputs, deadline
        self.answer: asyncio.Future[Values] = asyncio.get_running_loop().create_future()

    def finish(self, outcome: Outcome) -> None:
        if self.answer.done():
            return
        if isinstance(outcome, Exception):
            self.answer.set_exception(outcome)
        else:
            self.answer.set_result(outcome)


class Part(Job):
    """Work that is done for another job, on that job's terms."""

    admitted = True

    def __init__(self, whole: Job, inputs: Values, then: Callable[["Part", Outcome], None]) -> None:
        self.method, self.inputs, self.outputs, self._then = whole.method, inputs, whole.outputs, then
        self.deadline, self.traced, self.spare, self.options = whole.deadline, whole.traced, whole.spare, whole.options
        self.leases, self.parts, self.requests = whole.leases, whole.parts, whole.requests
        self.stream, self.state = whole.stream, whole.state
        if whole.traced:
            self.warm_ups = whole.warm_ups = [] if whole.warm_ups is None else whole.warm_ups

    def finish(self, outcome: Outcome) -> None:
        self._then(self, outcome)

    def report_to(self, whole: Job) -> None:
        """For a part that was all of the other job's work."""
        whole.started_at, whole.ended_at = self.started_at, self.ended_at
        whole.profile, whole.notes, whole.steps = self.profile, self.notes, self.steps
