"""OpenTelemetry spans. They are made once a request has ended, from the times in its Record."""

import logging
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import missing_extra
from modelpool.runtime.core.job import EndedStep, Job
from modelpool.runtime.core.tracing import Profile
from modelpool.service.dialects.routes import route_of
from modelpool.service.errors import GRPC_CODES
from modelpool.service.observers.otel_variables import EXPORTERS
from modelpool.service.observers.record import Record

logger = logging.getLogger(__name__)

_LONGEST_FLUSH = 1000
_W3C_HEADERS = {b"traceparent", b"tracestate", b"baggage"}
_UNSAMPLED_PARENT = re.compile(rb"00-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-0[02]")
_LOW_BITS = 2**64 - 1  # of a trace id, which the ratio sampler goes by
_B3_HEADERS = {b"b3", b"x-b3-traceid"}


class _HeaderGetter:
    """Lets propagators read our lower-case byte headers, whatever letter case they ask in."""

    def get(self, headers: dict[bytes, bytes], name: str) -> list[str] | None:
        return [value.decode("latin-1")] if (value := headers.get(name.lower().encode("latin-1"))) else None

    def keys(self, headers: dict[bytes, bytes]) -> list[str]:
        return [name.decode("latin-1") for name in headers]


class _TraceIdGenerator(RandomIdGenerator):  # type: ignore[misc]
    """A root span gets the trace id that was drawn for its request."""

    drawn = 0

    def generate_trace_id(self) -> int:
        return self.drawn


class Spans:
    """The SDK's standard variables set it up. It leaves the process's global provider to whoever embeds the app."""

    def __init__(self, scheduler: Scheduler, exporters: Sequence[str]) -> None:
        if (resource := Resource.create()).attributes["service.name"].startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "modelpool"}))
        self._ids, self._scheduler, self._propagator = _TraceIdGenerator(), scheduler, propagate.get_global_textmap()
        self._parent_headers = {name.lower().encode() for name in self._propagator.fields}
        if self._parent_headers & _B3_HEADERS:  # each B3 propagator reads both forms, but lists only its own
            self._parent_headers |= _B3_HEADERS
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        installed = entry_points(group=EXPORTERS)
        for name in exporters:
            if name in installed.names:
                self._provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
            else:
                logger.warning("the span exporter %s %s", name, missing_extra("otel"))
        self._tracer = self._provider.get_tracer("modelpool")
        # Asking the SDK about a request costs a third of a small one, so ratio sampling is decided here first.
        self._bound = getattr(getattr(sampler := self._provider.sampler, "_root", sampler), "bound", 2**64)
        self._bound_if_unsampled = getattr(sampler, "bound", 0 if hasattr(sampler, "_root") else 2**64)
        self._reads_only_w3c = b"traceparent" in self._parent_headers and self._parent_headers <= _W3C_HEADERS

    def identify(self, record: Record) -> Any:
        """Sets the record's trace id, and returns the context of its caller's span."""
        parent = Context()
        if self._may_have_parent(record):
            with suppress(Exception):  # not every propagator survives a malformed header
                parent = self._propagator.extract(record.headers, parent, _HeaderGetter())
        inherited = trace.get_current_span(parent).get_span_context().trace_id
        record.span_trace_id = inherited or record.span_trace_id or random.getrandbits(128)
        return parent

    def observe(self, records: Sequence[Record]) -> None:
        for record in records:
            if not record.is_inference:
                continue
            if self._reads_only_w3c and (
                parent := _UNSAMPLED_PARENT.fullmatch(record.headers.get(b"traceparent", b""))
            ):
                record.span_trace_id = trace_id = int(parent[1], 16)
                may_be_sampled = trace_id & _LOW_BITS < self._bound_if_unsampled
            else:
                record.span_trace_id = trace_id = record.span_trace_id or random.getrandbits(128)
                may_be_sampled = trace_id & _LOW_BITS < self._bound or self._may_have_parent(record)
            if may_be_sampled:
                self._export(record)

    def flush(self) -> None:
        self._provider.force_flush(_LONGEST_FLUSH)

    def _may_have_parent(self, record: Record) -> bool:
        return not record.headers.keys().isdisjoint(self._parent_headers)

    def _export(self, record: Record) -> None:
        parent, now, offset = self.identify(record), time.perf_counter(), time.time_ns() - time.perf_counter_ns()
        self._ids.drawn, (name, attributes) = record.span_trace_id, _name_and_attributes(record)
        span = self._tracer.start_span(
            name, parent, trace.SpanKind.SERVER, attributes, start_time=offset + int(record.started * 1e9)
        )
        if not span.is_recording():
            return
        if record.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        start = record.arrived
        for stage, seconds in record.stages() if record.status == 200 else ():
            child = self._add_span(span, offset, stage, start, start := min(start + seconds, now))
            if stage == "run" and (job := record.job):
                self._add_steps(child, offset, job, start)
        span.end(offset + int(now * 1e9))

    def _add_steps(self, parent: Any, offset: int, run: Job | EndedStep, end: float) -> None:
        for step in run.steps:
            span = self._add_span(parent, offset, step.name, step.queued_at, step.ended_at)
            self._add_steps(span, offset, step, step.ended_at)
        if run.profile and not run.steps:
            self._scheduler.compute(partial(self._add_operators, parent, offset, run.profile, end))

    def _add_span(self, parent: Any, offset: int, name: str, start: float, end: float, attributes: Any = None) -> Any:
        span = self._tracer.start_span(
            name, trace.set_span_in_context(parent), attributes=attributes, start_time=offset + int(start * 1e9)
        )
        span.end(offset + int(end * 1e9))
        return span

    def _add_operators(self, run: Any, offset: int, profile: Profile, end: float) -> None:
        """Adds a span for each operator. The profiled run ends when the request's run does, at `end`."""
        start = end - profile.duration_us / 1e6
        for one in profile.operators:
            began, ended = (start + (microseconds or 0) / 1e6 for microseconds in (one.start_us, one.end_us))
            self._add_span(run, offset, one.operator_name, began, ended, {"modelpool.node": one.node_name or ""})


def _name_and_attributes(record: Record) -> tuple[str, dict[str, Any]]:
    path = record.path
    attributes: dict[str, Any] = {"modelpool.model": record.model, "modelpool.version": record.version}
    attributes |= {"modelpool.request_id": record.id.decode(), "client.address": record.client}
    if record.verb == "gRPC":
        name, status = path[1:], GRPC_CODES.get(record.status, "INTERNAL")
        attributes |= {"rpc.system.name": "grpc", "rpc.method": name, "rpc.response.status_code": status}
    else:
        name, status = f"POST {route_of(path)}", str(record.status)
        attributes |= {"http.request.method": "POST", "http.route": route_of(path), "url.path": path}
        attributes["http.response.status_code"] = record.status
    attributes["error.type"] = status if record.status >= 500 else None
    return name, {key: value for key, value in attributes.items() if value}
