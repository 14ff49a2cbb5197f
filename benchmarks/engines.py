"""Each engine behind the server, against the same engine called directly: `make bench-engines`."""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import BUILD, wire
from benchmarks.direct import calls_a_second
from benchmarks.process import CORES, modelpool
from support import exports

WIDTHS = (256, 2048, 2048, 2048, 2048, 16)
ROWS = np.random.default_rng(0).standard_normal((exports.MOST_ROWS, WIDTHS[0]), np.float32)
RUNS, SECONDS = 5, 5


def prepare(path: Path):
    return partial(exports.direct(path), ROWS)


def compare(path: Path) -> str:
    served, direct, messages = [], [], [wire.npy({"x": ROWS + shift}) for shift in range(8)]
    with modelpool(path, "--trust-models", program=Path(sys.executable).with_name("modelpool")) as server:
        (answer,) = wire.read_outputs(server.answer("/predict", messages[0])).values()
        np.testing.assert_allclose(answer, prepare(path)().ravel(), rtol=1e-3, atol=1e-4)
        server.wrk("/predict", messages, 2 * CORES, 1)
        for _ in range(RUNS):
            server.settle()
            result = server.wrk("/predict", messages, 2 * CORES, SECONDS)
            served.append((result["requests"] - result["non_2xx"]) / result["seconds"])
            direct.append(calls_a_second(partial(prepare, path), SECONDS))
        engine = server.json("/models")["models"][0]["engine"]
    ours, limit = statistics.median(served), statistics.median(direct)
    return f"| {engine} | {1e3 * CORES / limit:.0f} | {limit:.1f} | {ours:.1f} | {ours / limit:.0%} |"


if __name__ == "__main__":
    BUILD.mkdir(parents=True, exist_ok=True)
    print("| Engine | ms a run | Direct, runs/s | Served, req/s | Share |\n|---|--:|--:|--:|--:|")
    for suffix in sys.argv[1:] or (".onnx", ".pte", ".json", ".circle", ".xml", ".pt2"):
        with tempfile.TemporaryDirectory() as folder:
            print(compare(exports.dense(Path(folder, f"model{suffix}"), WIDTHS)), flush=True)
