"""Where a run's time goes. Every time is in microseconds."""

import uuid
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

Timing: TypeAlias = Literal["measured", "estimated"]
_SHORTEST_WAIT_SHOWN = 500


@dataclass(frozen=True)
class Operator:
    """One step of a plan. What the engine can't supply is None."""

    operator_name: str
    node_name: str | None = None
    output_names: list[str] | None = None
    start_us: float | None = None
    end_us: float | None = None
    estimated_cost: float | None = None
    """Its share of all the operators' time, from 0 to 1."""
    preferred_compute_unit: str | None = None
    supported_compute_units: list[str] | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    track: int = 0
    """That of its stage."""

    @property
    def duration_us(self) -> float:
        return (self.end_us or 0) - (self.start_us or 0)


@dataclass(frozen=True)
class Stage:
    name: str
    start_us: float
    end_us: float
    track: int = 0
    """The stages of track 0 follow one another, and add up to the whole. Those of the others ran beside them."""


def _moved(stage: Stage, by_us: float, within: str = "", by_tracks: int = 0) -> Stage:
    name = f"{within}: {stage.name}" if within and within != "run" else stage.name
    return Stage(name, round(stage.start_us + by_us, 3), round(stage.end_us + by_us, 3), stage.track + by_tracks)


@dataclass(frozen=True)
class Profile:
    """One warm run as an engine reports it. Times count from the run's start."""

    operators: list[Operator]
    duration_us: float
    timing: Timing = "measured"
    stages: Sequence[Stage] = ()
    """For a run that is made of steps."""
    remarks: Sequence[str] = ()
    """What its operators leave out."""

    @classmethod
    def of_steps(cls, spans: Sequence["Span"]) -> "Profile":
        """Each step is laid after those that it needs, so what tracing added between them is left out."""
        times: list[tuple[float, float]] = []
        for span in spans:
            ready = max((times[need][1] for need in span.needs), default=0)
            times.append((ready, ready + span.shown_wait_us + span.profile.duration_us))
        stages: list[Stage] = []
        operators: list[Operator] = []
        for span, (ready, _), track in zip(spans, times, _tracks(spans, times), strict=True):
            start, own = ready + span.shown_wait_us, span.profile
            if span.shown_wait_us:
                stages.append(_moved(Stage("queue", 0, span.shown_wait_us), ready, span.name, track))
            inner = [_moved(stage, start, span.name, track) for stage in own.stages]
            stages += inner or [_moved(Stage(span.name, 0, own.duration_us), start, "", track)]
            operators += [replace(one, track=one.track + track) for one in own.costed(start)]
        timing: Timing = "measured" if all(span.profile.timing == "measured" for span in spans) else "estimated"
        remarks = dict.fromkeys(remark for span in spans for remark in span.profile.remarks)
        return cls(operators, max(end for _, end in times), timing, stages, [*remarks])

    @classmethod
    def end_to_end(cls, operators: Sequence[Operator], microseconds: Sequence[float]) -> "Profile":
        """For an engine that gives durations, but no starts."""
        marks = list(accumulate(microseconds, initial=0.0))
        spans = zip(operators, pairwise(marks), strict=True)
        return cls([replace(one, start_us=start, end_us=end) for one, (start, end) in spans], marks[-1], "estimated")

    @classmethod
    def of_results(cls, started: float, times: Sequence[float]) -> "Profile":
        """For a stream, from when each result came, in seconds. Each wait for one is listed as an operator."""
        marks = [0.0, *((time - started) * 1e6 for time in times or [started])]
        stages = [Stage("first result", 0, marks[1]), Stage("later results", marks[1], marks[-1])]
        waits = enumerate(pairwise(marks[: len(times) + 1]), 1)
        operators = [Operator("Result", f"result {at}", None, start, end) for at, (start, end) in waits]
        remarks = ["A stream's operators are its waits for each result."]
        return cls(operators, marks[-1], stages=stages[: len(marks) - 1], remarks=remarks)

    def costed(self, offset_us: float = 0) -> list[Operator]:
        total = sum(operator.duration_us for operator in self.operators)
        return [
            replace(
                operator,
                start_us=round(offset_us + (operator.start_us or 0), 3),
                end_us=round(offset_us + (operator.end_us or 0), 3),
                estimated_cost=operator.duration_us / total if total else 1 / len(self.operators),
            )
            for operator in self.operators
        ]

    def plan(self) -> list[Operator]:
        return [replace(operator, start_us=None, end_us=None) for operator in self.costed()]


@dataclass(frozen=True)
class Span:
    """One step of several, and the positions of those that it waited for."""

    name: str
    profile: Profile
    needs: tuple[int, ...] = ()
    queued_us: float = 0

    @property
    def shown_wait_us(self) -> float:
        return self.queued_us if self.queued_us >= _SHORTEST_WAIT_SHOWN else 0


def _tracks(spans: Sequence[Span], times: Sequence[tuple[float, float]]) -> list[int]:
    """Each step's first track. The chain of steps that took longest has track 0."""
    chain, choices = [], tuple(range(len(spans)))
    while choices:
        chain.append(last := max(choices, key=lambda at: (times[at][1], at)))
        choices = spans[last].needs
    taken: dict[int, range] = {}
    for at in dict.fromkeys((*chain, *range(len(spans)))):
        width = 1 + max((stage.track for stage in spans[at].profile.stages), default=0)
        beside = [
            one for other, one in taken.items() if times[other][0] < times[at][1] and times[at][0] < times[other][1]
        ]
        first = 0 if at in chain else max([1, *(one.stop for one in beside)])
        taken[at] = range(first, first + width)
    return [taken[at].start for at in range(len(spans))]


@dataclass(frozen=True)
class Trace:
    """One request's stages, with its operators inside the run stage. It holds no tensor values."""

    id: str
    model: str | None
    version: str | None
    method: str
    started_at: datetime
    stages: list[Stage]
    timing: Timing
    operators: list[Operator]
    overhead_us: float
    """What tracing added to the request, mostly by warming up. The stages leave it out."""
    remarks: list[str] = field(default_factory=list)
    """What the operators leave out."""

    @property
    def duration_us(self) -> float:
        return max(stage.end_us for stage in self.stages)

    def costliest(self, count: int | None = None) -> list[Operator]:
        return sorted(self.operators, key=lambda operator: -operator.duration_us)[:count]

    def by_type(self) -> dict[str, list[Operator]]:
        """The operators of each type, the costliest type first."""
        groups: dict[str, list[Operator]] = {}
        for operator in self.operators:
            groups.setdefault(operator.operator_name, []).append(operator)
        return dict(sorted(groups.items(), key=lambda group: -sum(operator.duration_us for operator in group[1])))

    def to_chrome(self) -> dict[str, Any]:
        """Chrome's trace event format, which Perfetto opens once it is saved as JSON."""
        events: list[dict[str, Any]] = [
            {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.model or self.method}},
        ]
        for track in range(1 + max(stage.track for stage in self.stages)):
            for thread, kind in enumerate(("stages", "operators"), 2 * track + 1):
                name = f"{kind}, parallel track {track}" if track else kind
                events.append({"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": name}})
        for stage in self.stages:
            times = {"ts": stage.start_us, "dur": round(stage.end_us - stage.start_us, 3)}
            events.append(
                {"ph": "X", "pid": 1, "tid": 2 * stage.track + 1, "name": stage.name, "cat": "stage", **times}
            )
        for operator in self.operators:
            names = {"name": operator.operator_name, "cat": operator.preferred_compute_unit or "operator"}
            details = {"node": operator.node_name, "outputs": operator.output_names, **operator.metadata}
            times = {"ts": operator.start_us or 0, "dur": round(operator.duration_us, 3)}
            events.append({"ph": "X", "pid": 1, "tid": 2 * operator.track + 2, **names, **times, "args": details})
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def new_trace_id() -> str:
    return uuid.uuid4().hex


def assemble(
    trace_id: str,
    names: tuple[str | None, str | None, str],
    seconds: Sequence[tuple[str, float]],
    profile: Profile,
    ended_at: datetime | None = None,
) -> Trace:
    """A trace of a request that has ended, from its model, version and method, and how long each stage took."""
    stages, clock, overhead, operators = [], 0.0, 0.0, []
    for name, taken in seconds:
        duration = taken * 1e6
        if name == "run":
            operators = profile.costed(clock)
            duration, overhead = profile.duration_us, max(0, duration - profile.duration_us)
            if profile.stages:
                stages += [_moved(stage, clock) for stage in profile.stages]
                clock = round(clock + duration, 3)
                continue
        stages.append(Stage(name, clock, clock := round(clock + duration, 3)))
    started_at = (ended_at or datetime.now(timezone.utc)) - timedelta(microseconds=clock + overhead)
    return Trace(trace_id, *names, started_at, stages, profile.timing, operators, round(overhead), [*profile.remarks])


class Tracer:
    """Keeps the traces of the newest runs that it was given to: `predictor.run(inputs, tracer=tracer)`."""

    def __init__(self, max_traces: int = 256) -> None:
        self._traces: deque[Trace] = deque(maxlen=max_traces)

    @property
    def traces(self) -> list[Trace]:
        """Newest first."""
        return list(self._traces)

    def record(self, trace: Trace) -> None:
        self._traces.appendleft(trace)
