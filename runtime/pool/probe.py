"""Measures a model as it loads: what a run costs, and whether batching is right and worth it."""

import time
from collections.abc import Callable

import numpy as np

from modelpool.runtime.errors import InvalidInputError, TooLargeError, quote
from modelpool.runtime.pool.batcher import Batcher
from modelpool.runtime.pool.stacking import MixedRowsError, check_same, same, split, stack
from modelpool.runtime.predictor import Predictor
from modelpool.runtime.samples import made_up
from modelpool.runtime.specs import MethodSpec, Values

# Rows and the scale of the values in each probe request. Unequal scales expose statistics taken over the batch.
_REQUESTS = ((1, 1), (1, 16), (2, 4), (1, 8), (1, 2), (1, 12))
_LEAST_GAIN = 1.05
# A run this long already fills the CPU, and probing it would slow the start.
SLOWEST_WORTH_BATCHING = 0.04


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


def probe_batching(
    predictor: Predictor, method: MethodSpec, mode: str, sample: Values | None, cost: float | None
) -> Batcher:
    """`on` batches unless that is seen to be wrong; `auto` only if it is seen to be right and faster."""
    if mode == "off":
        return Batcher(False, "batching is set to off")
    if obstacle := _obstacle(method):
        return Batcher(False, obstacle)
    if sample is None or cost is None:
        return _unproven(mode, "no made-up input ran; add an example file")
    if mode == "auto" and cost > SLOWEST_WORTH_BATCHING:
        return Batcher(False, f"one run takes {cost * 1e3:.0f} ms, too long to gain from batching")
    if len({len(array) if array.ndim else 0 for array in sample.values()} - {0}) != 1:
        return Batcher(False, "the inputs don't share their first axis")
    try:
        return _compare(predictor, method, mode, _varied_requests(method, sample))
    except MixedRowsError as error:
        return Batcher(False, f"in the probe, {error}")
    except (InvalidInputError, TooLargeError) as error:
        return _unproven(mode, f"the probe could not run: {error}")


def _obstacle(method: MethodSpec) -> str | None:
    if not method.required_inputs:
        return "the model needs no inputs"
    for spec in method.required_inputs:
        if spec.kind != "tensor" or not spec.shape or spec.shape[0] != -1:
            return f"input {quote(spec.name)} has no free first axis"
    return None


def _unproven(mode: str, why: str) -> Batcher:
    return Batcher(True, f"batching is set to on, unchecked: {why}", False) if mode == "on" else Batcher(False, why)


def _varied_requests(method: MethodSpec, sample: Values) -> list[Values]:
    """The sample's own rows if it has several, and otherwise made-up ones of its shape."""
    required = {spec.name: sample[spec.name] for spec in method.required_inputs}
    available = len(next(iter(required.values())))
    random = np.random.default_rng(0)
    requests, start = [], 0
    for rows, scale in _REQUESTS:
        if available > 1:
            chosen = np.arange(start, start := start + rows) % available
            requests.append({name: array[chosen] for name, array in required.items()})
        else:
            shapes = {name: (rows, *array.shape[1:]) for name, array in required.items()}
            requests.append({name: made_up(method.input(name), shapes[name], random, scale) for name in required})
    return requests


def _compare(predictor: Predictor, method: MethodSpec, mode: str, requests: list[Values]) -> Batcher:
    rows = [count for count, _ in _REQUESTS]

    def run_alone() -> list[Values]:
        return [predictor.run_validated(method.name, request, method.output_names) for request in requests]

    def run_together() -> list[Values]:
        return split(predictor.run_validated(method.name, stack(requests), method.output_names), rows)

    alone = run_alone()
    check_same(run_together(), alone)
    if all(same(value[:1], alone[0][name]) for answer in alone for name, value in answer.items()):
        return _unproven(
            mode, "the probe's outputs don't vary, so they prove nothing; add an example with several rows"
        )
    if mode == "on":
        return Batcher(True, "batching is set to on, and probe rows gave the same answers together and alone")
    alone_time, together_time = fastest(run_alone, run_together, budget=0.25)
    gain = alone_time / together_time
    verdict = f"probe rows gave the same answers together and alone, at {gain:.2f} times the speed"
    return Batcher(gain >= _LEAST_GAIN, verdict if gain >= _LEAST_GAIN else f"no faster: {verdict}")
