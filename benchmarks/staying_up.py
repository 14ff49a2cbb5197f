"""Many models, load cycles and overload: `python -m benchmarks.staying_up`."""

import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import wire
from benchmarks.arrivals import at_fixed_rate
from benchmarks.loads import engine_outputs, inputs_for, model_path
from benchmarks.process import modelpool

POST = (b"", {"authorization": "Bearer admin"})


def distinct_copies(folder: Path, count: int) -> list[wire.Tensors]:
    """Saves MiniLM with its last bias moved by a different amount each time. Returns each copy's own outputs."""
    model, expected = onnx.load(model_path("minilm")), []
    bias = next(one for one in model.graph.initializer if one.name.endswith("layer.5.output.LayerNorm.bias"))
    for index in range(count):
        bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
        onnx.save(model, path := folder / f"m{index}.onnx")
        expected.append({name: array.copy() for name, array in engine_outputs(path, inputs_for("minilm")).items()})
    return expected


def many_models() -> None:
    message, choices, done = wire.native(inputs_for("minilm")), random.Random(0), threading.Event()
    with modelpool() as server:
        empty = server.pss_mb()
    with tempfile.TemporaryDirectory() as folder:
        expected = distinct_copies(Path(folder), 20)
        budget = 5 * Path(folder, "m0.onnx").stat().st_size
        with modelpool(folder, "--memory-budget", budget) as server, ThreadPoolExecutor(5) as threads:

            def watch() -> list[float]:
                return [server.pss_mb() for _ in iter(lambda: done.wait(0.05), True)]

            def ask(index: int) -> None:
                wire.check_outputs(server.answer(f"/models/m{index}/predict", message), expected[index])

            samples = threads.submit(watch)
            try:
                list(threads.map(ask, choices.sample(list(range(20)) * 3, 60)))
            finally:
                done.set()
            lines = server.answer("/metrics").decode().splitlines()
    evictions = sum(float(line.split()[-1]) for line in lines if line.startswith("modelpool_evictions_total"))
    print(
        f"20 MiniLMs under a budget of {budget / 1e6:.0f} MB: 60 right answers, {evictions:.0f} evictions;",
        f"at most {max(samples.result()) - empty:.0f} MB over the empty server's {empty:.0f} MB",
    )


def load_cycles() -> None:
    with modelpool(model_path("resnet50"), "--admin-key", "admin") as server:
        after = []
        for _ in range(30):
            server.answer("/models/resnet50/load", POST)
            server.answer("/predict", wire.npy(inputs_for("resnet50")))
            server.answer("/models/resnet50/unload", POST)
            after.append(server.pss_mb())
    print(f"ResNet-50 loaded, run and unloaded: {after[0]:.1f} MB after the first cycle, {after[-1]:.1f} after 30")


def overload(seconds: int = 20) -> None:
    path, message = "/models/resnet50/predict", wire.npy(inputs_for("resnet50"))
    with modelpool(model_path("resnet50")) as server:

        def capacity() -> float:
            server.settle()
            result = server.wrk(path, [message], 4, 6)
            return result["requests"] / result["seconds"]

        before, peak = capacity(), 0.0
        with ThreadPoolExecutor(1) as thread:
            flood = thread.submit(at_fixed_rate, server.port, path, message, 10 * before, seconds)
            while not flood.done():
                peak = max(peak, server.pss_mb())
                time.sleep(2)
        usual = (before + capacity()) / 2
    times = flood.result()
    good, p99 = len(times["200"]) / seconds, {name: np.percentile(taken, 99) * 1e3 for name, taken in times.items()}
    print(
        f"{10 * before:.0f} requests a second against a capacity of {usual:.1f}: {good:.1f} good answers a second",
        f"({good / usual:.0%}); p99 of {p99['429']:.1f} ms for refusals and {p99['healthz']:.1f} ms for /healthz;",
        f"at most {peak:.0f} MB; replies: { {name: len(taken) for name, taken in times.items()} }",
    )


if __name__ == "__main__":
    many_models()
    load_cycles()
    overload()
