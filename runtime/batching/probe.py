"""Measures a model as it loads: what a run costs, where its rows go, and whether batching is right and worth it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from modelpool.runtime.batching.batcher import Batcher, check_same
from modelpool.runtime.batching.collator import Collator, MixedRowsError, count_rows, pick_rows, shape_of
from modelpool.runtime.batching.inline import MOST_INLINE_COST
from modelpool.runtime.batching.neighbours import hostile_neighbours
from modelpool.runtime.core.errors import DeadlineExceededError, EngineError, InvalidInputError, TooLargeError
from modelpool.runtime.core.sameness import same
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.crossings import FEWER_ROWS, MORE_ROWS
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.program import Program, find_crossing
from modelpool.runtime.library.samples import made_up

# Rows and the scale of the values in each probe request. Unequal scales expose statistics taken over the batch.
_REQUESTS = ((1, 1), (1, 16), (2, 4), (1, 8), (1, 2), (1, 12))
_LEAST_GAIN = 1.05
_COPIES_TIMED = 16
# A run this long already fills the CPU, and probing it would slow the start.
SLOWEST_WORTH_BATCHING = 0.04
LONGEST_BATCH = 0.1
_SLOWEST_WORTH_ANOTHER_RUN = 1


def fastest(*calls: Callable[[], object], budget: float = 0.02) -> list[float]:
    """Each call's best time in seconds, taken in turns. Noise only ever adds time."""
    best = [float("inf")] * len(calls)
    give_up = time.perf_counter() + budget
    for _ in range(20):
        for index, call in enumerate(calls):
            started = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - started)
        if time.perf_counter() > give_up:
            break
    return best


class Probe:
    """Runs one method on variations of a sample that has run, and whose run took `cost` seconds."""

    def __init__(self, program: Program, predictor: Predictor, collator: Collator, sample: Values, cost: float) -> None:
        self._program, self._predictor, self._collator = program, predictor, collator
        self._method, self._sample, self._cost = collator.method, collator.covered(sample), cost

    def row_axes(self) -> dict[str, list[int]]:
        """For each output, the axes that grow with the rows or, if their number is fixed, that keep them apart."""
        if not (rows := count_rows(self._sample)) or self._cost > _SLOWEST_WORTH_ANOTHER_RUN:
            return {}
        with suppress(InvalidInputError, TooLargeError):
            if self._collator.obstacle() is None:
                two, three = (self._run(pick_rows(self._sample, range(count))) for count in (2, 3))
                sizes = {name: zip(shape_of(two[name]), shape_of(three[name]), strict=False) for name in two}
                return {name: [axis for axis, pair in enumerate(sizes[name]) if pair == (2, 3)] for name in two}
            one, other = (self._made_up(rows, seed) for seed in (0, 1))
            changed = {name: np.concatenate([other[name][:1], one[name][1:]]) for name in one}
            before, after = self._run(one), self._run(changed)
            return {name: _axes_that_keep_rows_apart(before[name], after[name], rows) for name in before}
        return {}

    def batcher(self, mode: str, max_batch: int) -> Batcher:
        """`on` batches unless that is seen to be wrong; `auto` only if it is seen to be right and faster."""
        if mode == "auto" and self._cost > SLOWEST_WORTH_BATCHING:
            return self._off(f"one run takes {self._cost * 1e3:.0f} ms, too long to gain from batching")
        if not count_rows(self._sample):
            return self._off("the inputs don't share their first axis")
        requests = self._varied_requests()
        joined = self._collator.join(requests)
        fewer, more = (pick_rows(joined, range(MORE_ROWS - count, MORE_ROWS)) for count in (FEWER_ROWS, MORE_ROWS))
        if crossing := find_crossing(self._program, self._method.name, fewer, more):
            return self._off(crossing)
        try:
            return self._compare(mode, requests, max_batch)
        except MixedRowsError as error:
            return self._off(f"in the probe, {error}")
        except (InvalidInputError, TooLargeError) as error:
            return unproven(self._collator, mode, f"the probe could not run: {error}")

    def cost_of_more(self) -> float | None:
        """The seconds that each further copy of the sample adds to a run, if runs are brief enough for it to matter."""
        if self._cost < MOST_INLINE_COST:
            with suppress(InvalidInputError, TooLargeError):
                many = self._collator.join([self._sample] * _COPIES_TIMED)
                one, together = fastest(lambda: self._run(self._sample), lambda: self._run(many), budget=0.005)
                return max(together - one, together / 8) / _COPIES_TIMED
        return None

    def _varied_requests(self) -> list[Values]:
        """The sample's own rows if it has several, and otherwise made-up ones of its shape."""
        requests, start = [], 0
        for seed, (rows, scale) in enumerate(_REQUESTS):
            if count_rows(self._sample) > 1:
                requests.append(pick_rows(self._sample, range(start, start := start + rows)))
            else:
                requests.append(self._made_up(rows, seed, scale))
        return requests

    def _made_up(self, rows: int, seed: int, scale: float = 1) -> Values:
        random, shapes = np.random.default_rng(seed), {name: one.shape[1:] for name, one in self._sample.items()}
        return {name: made_up(self._method.input(name), (rows, *shapes[name]), random, scale) for name in shapes}

    def _compare(self, mode: str, requests: list[Values], max_batch: int) -> Batcher:
        alone = [*map(self._run, requests)]
        check_same(self._run_together(requests), alone)
        # Some graphs take another path for a large batch.
        most_rows = min(max_batch, int(LONGEST_BATCH / self._cost))
        if (repeats := most_rows // sum(rows for rows, _ in _REQUESTS)) > 1:
            check_same(self._run_together(requests * repeats), alone * repeats)
        self._try_neighbours(requests[0], alone[0])
        if all(same(value[:1], alone[0][name]) for answer in alone for name, value in answer.items()):
            why = "the probe's outputs don't vary, so they prove nothing; add an example with several rows"
            return unproven(self._collator, mode, why)
        verdict = "probe rows gave the same answers together and alone"
        if mode == "on":
            return Batcher(self._collator, True, f"batching is set to on, and {verdict}")
        calls = (lambda: [*map(self._run, requests)], lambda: self._run_together(requests))
        times = fastest(*calls, budget=0.25)
        if times[0] / times[1] < _LEAST_GAIN:  # one disturbed run would leave it off for good
            times = [*map(min, times, fastest(*calls, budget=0.5))]
        verdict += f", at {times[0] / times[1]:.2f} times the speed"
        faster = times[0] / times[1] >= _LEAST_GAIN
        batcher = Batcher(self._collator, faster, verdict if faster else f"no faster: {verdict}")
        batcher.pays = faster
        return batcher

    def _try_neighbours(self, request: Values, alone: Values) -> None:
        for kind, neighbour in hostile_neighbours(request):
            try:
                with self._time_limit():
                    check_same([self._run_together([neighbour, request, neighbour])[1]], [alone])
            except MixedRowsError as error:
                raise MixedRowsError(f"{error}, beside a row of {kind} values") from None
            except (InvalidInputError, TooLargeError):
                continue  # a live batch that fails is run again one request at a time
            except (EngineError, DeadlineExceededError) as error:
                raise MixedRowsError(f"a row of {kind} values stopped the others: {error}") from None

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """For a model that loops as often as a value says."""
        timer = threading.Timer(2 + 100 * self._cost, self._predictor.interrupt)
        timer.start()
        try:
            yield
        except InvalidInputError:
            if timer.finished.is_set():
                raise DeadlineExceededError("the run didn't end") from None
            raise
        finally:
            timer.cancel()

    def _run(self, inputs: Values) -> Values:
        return self._predictor.run_validated(self._method.name, inputs, self._method.output_names)

    def _run_together(self, requests: list[Values]) -> list[Values]:
        joined = self._collator.join(requests)
        return self._collator.split(self._run(joined), [*map(count_rows, requests)], joined)

    def _off(self, reason: str) -> Batcher:
        return Batcher(self._collator, False, reason)


def unproven(collator: Collator, mode: str, why: str) -> Batcher:
    on = mode == "on"
    return Batcher(collator, on, f"batching is set to on, unchecked: {why}" if on else why, proven=False)


def _axes_that_keep_rows_apart(before: object, after: object, rows: int) -> list[int]:
    """Of an output from before and after the first row was changed."""
    axes = [axis for axis, size in enumerate(shape_of(before)) if size == rows]
    if len(axes) < 2 or not isinstance(before, np.ndarray) or shape_of(after) != before.shape:
        return axes
    others = range(1, rows)
    if same(before, after):  # which shows nothing
        return []
    return [axis for axis in axes if same(before.take(others, axis), np.take(after, others, axis))]  # type: ignore[call-overload]
