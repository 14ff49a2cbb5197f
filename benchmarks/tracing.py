"""Whether traces are true and cheap, and what the load cache saves: `python -m benchmarks.tracing`."""

import statistics
import subprocess
import tempfile

from benchmarks import wire
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import inputs_for, model_path
from benchmarks.process import modelpool

LOAD = """
import sys, time, onnxruntime
from modelpool.runtime import load
started = time.perf_counter()
load(sys.argv[1], cache_dir=sys.argv[2] or None)
print(time.perf_counter() - started)
"""


def coverage(model: str) -> None:
    shares, overheads = [], []
    with modelpool(model_path(model)) as server:
        for _ in range(5):
            trace_id = server.json("/predict?trace=true", wire.native(inputs_for(model)))["trace_id"]
            trace = server.json(f"/traces/{trace_id}")
            operators, run = trace["operators"], trace["stages"][2]
            shares.append(sum(one["end_us"] - one["start_us"] for one in operators) / (run["end_us"] - run["start_us"]))
            overheads.append(trace["overhead_us"] / 1e3)
    print(
        f"{model}: {sum(bool(one['output_names']) for one in operators)} of {len(operators)} operators have outputs;",
        f"costs sum to {sum(one['estimated_cost'] for one in operators):.6f};",
        f"they cover {statistics.median(shares):.1%} of the run; a trace adds {statistics.median(overheads):.0f} ms",
    )


def many_traces() -> None:
    with modelpool() as server:
        example, done = (server.answer("/models/digits/example"), {}), 0
        for total in (1000, 10_000):
            while done < total:
                done += server.wrk("/predict?trace=true", [example], 4, 2)["requests"]
            server.settle()
            files = sum(1 for _ in server.scratch.rglob("*"))
            print(f"after {done} traces: {server.pss_mb():.1f} MB, {files} files in the temporary and cache folders")


def load_cache() -> None:
    python = environment("modelpool", modelpool_packages()) / "python"
    with tempfile.TemporaryDirectory() as cache:

        def seconds(folder: str) -> float:
            return float(subprocess.check_output([python, "-c", LOAD, model_path("resnet50"), folder]))

        first = seconds(cache)
        plain, cached = map(statistics.median, zip(*((seconds(""), seconds(cache)) for _ in range(5)), strict=True))
    print(f"ResNet-50 loads in {plain:.3f} s with no cache, {first:.3f} s to fill it, and {cached:.3f} s from it")


if __name__ == "__main__":
    coverage("minilm")
    coverage("resnet50")
    many_traces()
    load_cache()
