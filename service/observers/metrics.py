"""Prometheus metrics. Requests update plain numbers, and a scrape reads them. Labels hold only served names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from time import perf_counter

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from modelpool.runtime.core.stats import SECONDS, Histogram
from modelpool.runtime.lifecycle.repository import Repository
from modelpool.runtime.lifecycle.shrinking import Shrinker
from modelpool.service.access.byte_budget import ByteBudget
from modelpool.service.observers.payloads import PayloadLog
from modelpool.service.observers.record import Record

Labels = dict[str, str]


class Metrics(Collector):
    def __init__(
        self, repository: Repository, shrinker: Shrinker, byte_budget: ByteBudget, payloads: PayloadLog | None
    ) -> None:
        self._payloads = payloads
        self._repository, self._shrinker, self._byte_budget = repository, shrinker, byte_budget
        self._requests: defaultdict[tuple[str, str], tuple[dict[int, int], Histogram]]
        self._requests = defaultdict(lambda: (defaultdict(int, {200: 0}), Histogram(SECONDS)))
        """For each model and version, the count of each status, and the durations."""
        self._resident_bytes = 0

    def observe(self, records: Sequence[Record]) -> None:
        now = perf_counter()
        for record in records:
            if record.is_inference:
                statuses, seconds = self._requests[record.model, record.version]
                statuses[record.status] += 1
                seconds.observe(now - record.started)

    def exposition(self, resident_bytes: int) -> bytes:
        self._resident_bytes, registry = resident_bytes, CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._traffic()
        yield from self._models()
        yield from self._memory()

    def _traffic(self) -> Iterator[Metric]:
        loaded = {(one.name, one.version) for one in self._repository.servables()}
        keys = sorted({*loaded, *self._requests})
        requests = [({"model": name, "version": version}, self._requests[name, version]) for name, version in keys]
        statuses = [(at | {"status": str(code)}, n) for at, (counts, _) in requests for code, n in counts.items()]
        yield _counter("requests", "Inference requests. Status 499 means that the caller left.", statuses)
        latencies = [(at, seconds) for at, (_, seconds) in requests]
        yield _histogram("request_duration_seconds", "From a request's headers to its reply.", latencies)
        pools = [({"model": one.name, "version": one.version}, one) for one in self._repository.servables()]
        waits = [(at, pool.stats.queue_seconds) for at, pool in pools]
        yield _histogram("queue_duration_seconds", "How long requests waited for a clone.", waits)
        yield _histogram("batch_size", "Requests in each run.", [(at, pool.stats.batch_size) for at, pool in pools])
        yield _gauge("queue_depth", "Requests that are waiting.", [(at, pool.depth) for at, pool in pools])
        streams = [(at, pool.stats) for at, pool in pools if pool.info.default.streams]
        firsts = [(at, stats.first_result_seconds) for at, stats in streams]
        yield _histogram("first_result_seconds", "From a request to its stream's first result.", firsts)
        gaps = [(at, stats.result_gap_seconds) for at, stats in streams]
        yield _histogram("result_gap_seconds", "From one result of a stream to the next.", gaps)
        errors = [(at, pool.live_error) for at, pool in pools if pool.live_error is not None]
        yield _gauge("live_error", "How far int8 is from the exact model on recent requests.", errors)
        yield _gauge("held_body_bytes", "Large bodies and replies in hand.", [({}, self._byte_budget.held_bytes)])
        if log := self._payloads:
            lines = [({"outcome": "written"}, log.written), ({"outcome": "dropped"}, log.dropped)]
            yield _counter("payload_log_lines", "Lines for the payload log.", lines)

    def _models(self) -> Iterator[Metric]:
        repository = self._repository
        states = [
            ({"model": row.name, "version": row.version or "", "state": row.state}, 1) for row in repository.status()
        ]
        yield _gauge(
            "model_state", "1 for the state that each version is in.", {str(row): row for row in states}.values()
        )
        sessions = [({"model": name}, model.sessions) for name, model in repository.models.items()]
        yield _gauge("sessions", "Open sessions.", [(at, len(table)) for at, table in sessions])
        yield _gauge("session_bytes", "The state that they hold.", [(at, table.size) for at, table in sessions])
        events = [({"model": name}, model.events) for name, model in repository.models.items()]
        loads = [(at | {"outcome": kind}, counts[kind]) for at, counts in events for kind in ("loaded", "failed")]
        yield _counter("loads", "Attempts to load a version.", loads)
        yield _counter(
            "evictions", "Unloads to fit the memory budget.", [(at, counts["evicted"]) for at, counts in events]
        )

    def _memory(self) -> Iterator[Metric]:
        shrinker, repository = self._shrinker, self._repository
        yield _gauge("resident_bytes", "PSS of the server and its workers.", [({}, self._resident_bytes)])
        weights = [
            ({"model": name, "version": str(number)}, one.stored.size)
            for name, model in repository.models.items()
            for number, one in model.ready.items()
        ]
        yield _gauge("weights_bytes", "The size of each loaded version's files.", weights)
        limit = repository.budget.limit
        yield _gauge("memory_budget_bytes", "The bound on loaded models.", [({}, limit)] if limit else [])
        yield _counter("shrinks", "Shrinks, asked for or not.", [({}, shrinker.shrinks)])
        yield _counter("shrink_released_bytes", "What shrinks gave back.", [({}, shrinker.released_bytes)])


def _counter(name: str, about: str, samples: Iterable[tuple[Labels, float]]) -> Metric:
    family = CounterMetricFamily(f"modelpool_{name}", about)
    for labels, value in samples:
        family.add_sample(f"{family.name}_total", labels, value)
    return family


def _gauge(name: str, about: str, samples: Iterable[tuple[Labels, float]]) -> Metric:
    family = GaugeMetricFamily(f"modelpool_{name}", about)
    for labels, value in samples:
        family.add_sample(family.name, labels, value)
    return family


def _histogram(name: str, about: str, samples: list[tuple[Labels, Histogram]]) -> Metric:
    family = HistogramMetricFamily(f"modelpool_{name}", about, labels=list(samples[0][0]) if samples else [])
    for labels, histogram in samples:
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric(list(labels.values()), buckets, histogram.total)
    return family
