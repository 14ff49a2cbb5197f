"""What models cost each other, and what an environment adds to a load: `python -m benchmarks.neighbours`."""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import wire
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import varied, varied_inputs
from benchmarks.process import modelpool
from benchmarks.tables_and_python import JSON, OURS, steps_folder

RUNS, MODELS = 5, 20
FORESTS = """
import sys, joblib, numpy
from sklearn.ensemble import RandomForestClassifier
for seed in range(int(sys.argv[2])):
    x = numpy.random.default_rng(seed).random((200, 4))
    joblib.dump(RandomForestClassifier(10).fit(x, x[:, 0] > 0.5), f"{sys.argv[1]}/m{seed}.joblib")
"""
ROW = json.dumps({"inputs": [[0.1, 0.2, 0.3, 0.4]]}).encode(), JSON


def beside_a_waiting_handler() -> None:
    waiting = [
        (json.dumps({"inputs": {"pixels": one["X"].tolist()}}).encode(), JSON) for one in varied_inputs("forest")
    ]
    idle, beside = [], []
    with modelpool(steps_folder(), "--trust-models") as server, ThreadPoolExecutor(1) as threads:
        for _ in range(RUNS):
            idle.append(server.wrk("/models/forest/predict", varied("forest", wire.native), 1, 2)["p50_ms"])
            load = threads.submit(server.wrk, "/models/waiting/predict", waiting, 64, 5)
            time.sleep(1.5)
            beside.append(server.wrk("/models/forest/predict", varied("forest", wire.native), 1, 2)["p50_ms"])
            load.result()
    print(f"The forest's p50: {median(idle):.2f} ms alone, {median(beside):.2f} ms beside W14")


def many_small_models(folder: Path) -> None:
    subprocess.run([OURS() / "python", "-c", FORESTS, folder, str(MODELS)], check=True)
    with modelpool(folder, "--trust-models", program=OURS() / "modelpool") as server:
        for index in range(MODELS):
            server.wrk(f"/models/m{index}/predict", [ROW], 1, 1)
        print(f"{MODELS} small scikit-learn models, each used: {server.pss_mb():.0f} MB")
        for index in range(MODELS):
            server.wrk(f"/models/m{index}/predict", [ROW], 32, 1)
        print(f"After each has had 32 connections: {server.pss_mb():.0f} MB")


def time_to_load(folder: Path, against: str | None) -> None:
    """The base install has no scikit-learn, so it builds an environment once, and then finds it in the cache."""
    programs = {
        "in the server's environment": OURS(),
        "in a cached one": environment("modelpool", modelpool_packages()),
    }
    if against:
        programs[f"at {against}"] = environment(
            f"tables-{against}", f"{modelpool_packages(against)} scikit-learn pandas pyarrow"
        )
    seconds = {name: [] for name in programs}
    for _ in range(RUNS):
        for name, where in programs.items():
            flags = "--trust-models", "--cache-dir", folder / ".cache"
            with modelpool(folder / "m0.joblib", *flags, program=where / "modelpool") as server:
                server.answer("/predict", ROW)
                seconds[name].append(time.monotonic() - server.started)
    print("From start to a first answer:", ", ".join(f"{median(seconds[name]):.2f} s {name}" for name in seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also time a load as it was at this commit")
    options = parser.parse_args()
    beside_a_waiting_handler()
    with tempfile.TemporaryDirectory() as scratch:
        many_small_models(Path(scratch))
        time_to_load(Path(scratch), options.against)
