"""Fine-tunes ResNet-50's head on drawn shapes, beside one pass of the engine: `python -m benchmarks.training`."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np
import psutil

from benchmarks.loads import model_path
from benchmarks.process import CORES

ROWS, SIDE, RUNS = 1000, 224, 3


def shapes() -> dict[str, np.ndarray]:
    """Discs, squares, triangles and crosses, of any colour, size and place, over noise."""
    random, (ys, xs) = np.random.default_rng(0), np.mgrid[:SIDE, :SIDE]
    images, labels = np.empty((ROWS, 3, SIDE, SIDE), np.float32), np.arange(ROWS) % 4
    for image, label in zip(images, labels, strict=True):
        radius, (left, top) = random.uniform(30, 60), random.uniform(60, SIDE - 60, 2)
        x, y = abs(xs - left) / radius, (ys - top) / radius
        square = np.maximum(x, abs(y)) < 1
        inside = [x**2 + y**2 < 1, square, square & (2 * x < y + 1), square & (np.minimum(x, abs(y)) < 0.3)][label]
        image[:] = random.normal(-1, 0.2, image.shape)
        image[:, inside] = random.uniform(0, 2, (3, 1))
    return {"pixel_values": images, "labels": labels}


def one_pass(images: np.ndarray) -> float:
    """At the engine's best: one run on each core."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session, started = ort.InferenceSession(model_path("resnet50"), options), perf_counter()
    with ThreadPoolExecutor(CORES) as threads:
        list(threads.map(lambda image: session.run(None, {"pixel_values": image[None]}), images))
    return perf_counter() - started


def train(data: Path) -> tuple[float, int]:
    """The whole command's seconds, and its worker's peak memory."""
    command = [sys.executable, "-m", "modelpool.service", "train", model_path("resnet50"), data, "-o"]
    started, peak = perf_counter(), 0
    with subprocess.Popen([*command, data.with_suffix(".onnx")], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    [peak, *(one.memory_info().rss for one in psutil.Process(process.pid).children(recursive=True))]
                )
            sleep(0.1)
    if process.returncode:
        raise RuntimeError("training failed")
    return perf_counter() - started, peak


def main() -> None:
    arrays = shapes()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(data := Path(folder, "shapes.npz"), **arrays)
        runs = [(one_pass(arrays["pixel_values"]), *train(data)) for _ in range(RUNS)]
    inference, training, peak = map(median, zip(*runs, strict=True))
    print(f"one pass {inference:.1f} s; training {training:.1f} s, against a target of {1.3 * inference + 5:.1f} s")
    print(f"peak memory {peak / 1e6:.0f} MB, of which the data is {arrays['pixel_values'].nbytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
