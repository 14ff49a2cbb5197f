import asyncio
import threading
from time import perf_counter

import numpy as np
import pytest

from modelpool.runtime import DeadlineExceededError, InvalidInputError, OverloadedError
from modelpool.runtime.batching import warmup
from modelpool.runtime.batching.batcher import Batcher
from modelpool.runtime.batching.linger import Linger
from modelpool.runtime.batching.padding import Pad
from modelpool.runtime.batching.probe import LONGEST_BATCH
from modelpool.runtime.batching.queue import JobQueue
from modelpool.runtime.batching.scheduler import Scheduler, Work
from modelpool.runtime.batching.warmup import choose_threads, warm_up
from modelpool.runtime.core.job import AwaitedJob
from modelpool.runtime.core.servable import run_job
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.engines.onnx.engine import OnnxModel
from modelpool.runtime.sources.manifest import read_lone_file
from support import models, tasks
from support.server import eventually

FOREVER = 10**12


@pytest.fixture
def warm(tmp_path):
    def warm(model, cpus=1, **settings):
        path = models.save(model, tmp_path / "m.onnx")
        return warm_up(read_lone_file(path), ModelSettings(**settings), Scheduler(cpus), LoadOptions())

    return warm


def submit(pool, inputs, timeout=60):
    return asyncio.ensure_future(
        run_job(pool, AwaitedJob("forward", inputs, pool.info.bare.output_names, perf_counter() + timeout))
    )


def run_together(pool, requests):
    """Answers or errors for requests that all arrive in one turn of the loop, and the largest batch."""

    async def main():
        return await asyncio.gather(*(submit(pool, request) for request in requests), return_exceptions=True)

    return asyncio.run(main()), pool.stats.largest_batch


def rows(count, width=3):
    return [{"x": row} for row in np.random.default_rng(1).random((count, 1, width), np.float32)]


@pytest.mark.parametrize("mode", ["auto", "on"])
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (models.unary("Softmax", "<axis = 0>"), 'Softmax node "y"'),
        (models.unary("Transpose"), "one row for each input row"),
        (models.identity(shape="[1, 3]"), "no free first axis"),
    ],
    ids=["softmax", "transpose", "fixed"],
)
def test_a_model_that_mixes_rows_is_not_batched(warm, model, reason, mode):
    warmed = warm(model, batching=mode)
    answers, largest = run_together(warmed, rows(3))
    assert (warmed.batcher.enabled, largest) == (False, 1)
    assert reason in warmed.batcher.reason
    np.testing.assert_equal(answers, [models.direct(model, request) for request in rows(3)])


class Due(AwaitedJob):
    def __init__(self, deadline):
        self.deadline = deadline


def test_a_clone_lingers_only_for_callers_who_were_just_answered():
    linger = Linger(clones=1)
    linger.after_run(answered=1, seconds=0.02, now=0)
    linger.on_arrival()
    assert linger.wait(1, linger.share(1, now=0), now=0) == 0
    linger.after_run(answered=3, seconds=0.02, now=1)
    waits = []
    for waiting in (1, 2, 3):
        linger.on_arrival()
        waits.append(linger.wait(waiting, linger.share(waiting, now=1.001), now=1.001))
    assert waits == pytest.approx([0.003, 0.003, 0])


def test_lingering_that_fills_no_batch_becomes_rare():
    linger, waits = Linger(clones=2), 0
    for now in range(200):
        linger.after_run(4, 0.02, now)
        waits += linger.wait(1, 4, now) > 0
        linger.wait(1, 4, now + 0.5)
    assert 3 < waits < 12


def test_a_job_that_would_end_too_late_goes_last():
    queue, jobs = JobQueue(), [Due(deadline) for deadline in (10, 11, 20)]
    for job in jobs:
        queue.add(job)
    assert [queue.take(1, 1, 1, likely_end=12)[0].deadline for _ in jobs] == [20, 11, 10]


def test_a_probe_that_proves_nothing_means_off(warm):
    constant = warm(models.build("(float[N, 3] x) => (float[N, 3] y) { y = Sub(x, x) }")).batcher
    assert not constant.enabled
    assert "don't vary" in constant.reason
    picky = models.build("(float[N, M] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.ones((7, 1), np.float32))
    assert "no made-up input ran" in warm(picky).batcher.reason


@pytest.fixture
def unreadable(monkeypatch):
    """As on an engine whose graph can't be read."""
    monkeypatch.setattr(OnnxModel, "crossing", Model.crossing)


@pytest.mark.parametrize(
    ("kind", "trigger", "values"),
    [
        ("float", "big = Constant<value_float = 500.0>() hit = Greater(x, big)", "large"),
        ("float", "zero = Sub(x, x) hit = Less(x, zero)", "negative"),
        ("float", "hit = IsNaN(x)", "NaN"),
        ("int64", "big = Constant<value_int = 4000000000>() hit = Greater(x, big)", "huge"),
    ],
)
def test_the_probe_tries_hostile_neighbours(warm, unreadable, kind, trigger, values):
    body = f"{trigger} flags = CastLike(hit, x) any = ReduceMax(flags) y = Add(x, any)"
    batcher = warm(models.build(f"({kind}[N, 3] x) => ({kind}[N, 3] y) {{ {body} }}"), batching="on").batcher
    assert not batcher.enabled
    assert f"a row of {values} values" in batcher.reason


def test_the_probe_gives_up_on_a_neighbour_that_never_ends(warm, unreadable):
    assert "didn't end" in warm(models.slow(), batching="on").batcher.reason


def test_live_batches_are_rechecked_for_as_long_as_the_model_serves(warm, unreadable):
    body = "hit = Equal(x, k) flags = CastLike(hit, x) any = ReduceMax(flags) y = Add(x, any)"
    sly = models.build(f"(float[N, 3] x) => (float[N, 3] y) {{ {body} }}", k=np.float32(777))
    warmed, requests = warm(sly, batching="on"), [*rows(3), {"x": np.float32([[777, 0, 0]])}]
    for _ in range(120):
        run_together(warmed, rows(4))
    assert warmed.batcher.enabled
    eventually(lambda: [run_together(warmed, requests) for _ in range(50)] and not warmed.batcher.enabled)
    assert "live batch" in warmed.batcher.reason
    np.testing.assert_equal(run_together(warmed, requests)[0], [models.direct(sly, request) for request in requests])


def test_the_order_of_inputs_splits_no_batch(warm):
    a, b = np.float32([[1, 2]]), np.float32([[10, 30]])
    answers, largest = run_together(warm(models.two_inputs(), batching="on"), [{"a": a, "b": b}, {"b": b, "a": a}] * 4)
    assert largest >= 7
    assert [answer["diff"].tolist() for answer in answers] == [[[-9, -28]]] * 8


def test_only_the_bad_member_of_a_batch_fails(warm):
    requests = [{"index": np.int64([index])} for index in (0, 1, 2, 99, 3, 4, 5, 6)]
    answers, largest = run_together(warm(models.lookup(), batching="on"), requests)
    assert largest > 1
    assert isinstance(answers.pop(3), InvalidInputError)
    assert [answer["y"][0, 0] for answer in answers] == [0, 4, 8, 12, 16, 20, 24]


def test_unequal_lengths_are_never_padded(warm):
    model = models.build("(float[N, M] x) => (float[N, M] y) { y = Softmax(x) }")
    warmed, requests = warm(model, batching="on"), [*rows(3, 3), *rows(3, 18), *rows(2, 3)]
    answers, largest = run_together(warmed, requests)
    assert (largest > 1, warmed.batcher.enabled) == (True, True)
    for answer, request in zip(answers, requests, strict=True):
        np.testing.assert_allclose(answer["y"], models.direct(model, request)["y"], rtol=1e-6)


def test_a_slow_model_answers_with_batching_on(warm):
    warmed = warm(models.slow(), batching="on")
    warmed.batcher.enabled = True
    answers, largest = run_together(warmed, [{"steps": np.int64([50_000])}] * 4)
    assert ([answer["y"][0] for answer in answers], largest) == ([50_000] * 4, 3)


@pytest.mark.parametrize(
    ("model", "cost", "inline"),
    [(models.scale(2), 1e-5, True), (models.scale(2), 1e-3, False), (models.slow(), 1e-5, False)],
    ids=["cheap", "costly", "unbounded"],
)
def test_only_cheap_bounded_models_run_on_the_loop(warm, monkeypatch, model, cost, inline):
    monkeypatch.setattr(warmup, "fastest", lambda _: [cost])
    assert warm(model).describe()[0]["inline"] == inline


@pytest.mark.parametrize("mode", ["auto", "on"])
def test_a_run_of_texts_is_kept_brief_in_either_mode(warm, monkeypatch, mode):
    monkeypatch.setattr(warmup, "fastest", lambda _: [LONGEST_BATCH / 4.5])
    pool = warm(tasks.text_graph(), batching=mode)
    row = {name: np.ones_like(value[:1]) for name, value in pool.info.examples["forward"].items()}
    pool.pad_with(Batcher(Pad(pool.info.bare, dict.fromkeys(row, 0)), True, "as if proven"))
    monkeypatch.setattr(AwaitedJob, "pads", True)
    assert run_together(pool, [row] * 40)[1] == 4 * len(pool.info.examples["forward"]["input_ids"])


def test_the_queue_is_bounded_and_deadlines_stop_runs(warm):
    async def main():
        pool = warm(models.slow(), clones=1, max_queue=2, batching="off")
        running = submit(pool, {"steps": np.int64([FOREVER])}, timeout=0.3)
        expired = submit(pool, {"steps": np.int64([FOREVER])}, timeout=0.1)
        withdrawn = submit(pool, {"steps": np.int64([FOREVER])})
        with pytest.raises(OverloadedError, match="max_queue is 2"):
            await submit(pool, {"steps": np.int64([1])})
        withdrawn.cancel()
        for answer in (expired, running):
            with pytest.raises(DeadlineExceededError):
                await answer
        assert (await submit(pool, {"steps": np.int64([5])}))["y"] == [5]
        assert pool.stats.batch_size.count == 2

    asyncio.run(main())


class Claimant:
    """Work whose duration is a step of a fake clock."""

    def __init__(self, name, jobs, seconds, world, cpus=1):
        self.name, self.jobs, self.seconds, self.world, self.cpus, self.usage = name, jobs, seconds, world, cpus, 0

    def has_only_spare_work(self):
        return False

    def cpus_wanted(self):
        return self.cpus if self.jobs else 0

    def start(self):
        self.jobs -= 1
        self.world.order += self.name
        self.world.busy += self.cpus
        self.world.peak = max(self.world.peak, self.world.busy)
        return Work(self.run, self.finish)

    def run(self):
        self.world.time.now = self.world.clock() + self.seconds

    def finish(self):
        self.world.busy -= self.cpus


class World:
    order, busy, peak, time = "", 0, 0, threading.local()

    def clock(self):
        return getattr(self.time, "now", 0)

    def play(self, cpus, *claims):
        async def main():
            scheduler = Scheduler(cpus, self.clock)
            for name, jobs, seconds, *width in claims:
                scheduler.wake(Claimant(name, jobs, seconds, self, *width))
            while self.busy:
                await asyncio.sleep(0)

        asyncio.run(main())
        return self


def test_a_busy_model_does_not_starve_a_quiet_one():
    assert World().play(1, ("B", 4, 10), ("q", 3, 1)).order == "BqqqBBB"


def test_threads_stay_inside_the_budget_over_all_models():
    world = World().play(4, ("a", 9, 1), ("W", 3, 1, 3), ("b", 9, 1, 2))
    assert (world.peak, len(world.order)) == (4, 21)


@pytest.mark.parametrize(
    ("cost", "cpus", "clones", "threads"),
    [
        (1e-5, 16, None, 1),
        (None, 16, None, 1),
        (0.08, 2, None, 1),
        (0.08, 2, 1, 2),
        (0.045, 16, None, 4),
        (1, 64, None, 8),
    ],
)
def test_threads_follow_the_measured_cost(cost, cpus, clones, threads):
    assert choose_threads(cost, cpus, clones) == threads
