"""Ten times the body, the connections and the models: `python -m benchmarks.growth`."""

import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import wire
from benchmarks.loads import model_path, varied_inputs
from benchmarks.process import modelpool

RUNS, SECONDS = 3, 2


def under_load(rows: int, connections: int, copies: int) -> tuple[float, float, float]:
    """CPU milliseconds a request, MB of memory, and seconds until ready."""
    messages = [wire.native({"X": np.repeat(one["X"], rows, 0)}) for one in varied_inputs("forest")[: 4 + 2000 // rows]]
    with tempfile.TemporaryDirectory() as folder:
        for index in range(copies):
            shutil.copy(model_path("forest"), Path(folder, f"m{index}.onnx"))
        with modelpool(folder) as server:
            start_s, cpu = time.monotonic() - server.started, server.cpu_seconds()
            result = server.wrk("/models/m0/predict", messages, connections, SECONDS)
            if result["non_2xx"] or result["socket_errors"]:
                raise RuntimeError(f"requests failed under load: {result}")
            return 1e3 * (server.cpu_seconds() - cpu) / result["requests"], server.pss_mb(), start_s


def main() -> None:
    print("| Ten times the | CPU ms a request | PSS MB | Start s |\n|---|---|---|---|")
    for title, sizes in {
        "Body: 2,000 to 20,000 rows": [(2000, 1, 1), (20_000, 1, 1)],
        "Connections: 32 to 320": [(1, 32, 1), (1, 320, 1)],
        "Models: 10 to 100": [(1, 32, 10), (1, 32, 100)],
    }.items():
        turns = [[under_load(*size) for size in sizes] for _ in range(RUNS)]
        small, large = ([*map(median, zip(*runs, strict=True))] for runs in zip(*turns, strict=True))
        print(
            f"| {title} | {' | '.join(f'{a:.3g} to {b:.3g}' for a, b in zip(small, large, strict=True))} |", flush=True
        )


if __name__ == "__main__":
    main()
