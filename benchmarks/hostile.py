"""Ill-behaved clients and version swaps beside a well-behaved client: `python -m benchmarks.hostile`."""

import argparse
import io
import multiprocessing
import shutil
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import onnx

from benchmarks import wire
from benchmarks.environments import environment, modelpool_packages
from benchmarks.loads import expected_outputs, inputs_for, model_path
from benchmarks.process import HOST, free_port, running

EXPAND = """<ir_version: 10, opset_import: ["": 21]> expand (int64[1] count) => (float[?] y) {
    third = Constant<value = float[1] {0.3333}>()
    y = Expand(third, count)
}"""


def post(path: str, body: bytes, *headers: str) -> bytes:
    return "\r\n".join([f"POST {path} HTTP/1.1", f"Content-Length: {len(body)}", *headers, "", ""]).encode() + body


def ill_behaved() -> list[tuple[bytes, float, int]]:
    """What each kind sends, the seconds for which it then reads nothing, and how many of it there are at a time."""
    packed, row = io.BytesIO(), wire.native(inputs_for("forest"))[0]
    np.savez_compressed(packed, X=np.zeros((250_000, 64), np.float32))
    return [
        (post("/models/expand/predict", b'{"inputs": [50000000]}'), 3, 1),
        (post("/models/expand/predict", b'{"inputs": [2000000]}'), 20, 24),
        (post("/models/forest/predict?outputs=label", packed.getvalue(), "Content-Type: application/x-npz"), 5, 8),
        (b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"X: y\r\n" * 1_000_000, 1, 1),
        (post("/predict", b"{}", *(f"X-{number}: {'x' * 1000}" for number in range(70))), 1, 1),
        (post("/models/forest/predict", row, "Connection: Upgrade", "Upgrade: h2c") * 600, 2, 1),
        (post("/models/forest/predict", bytes(1_000_000))[:200_000], 30, 4),
    ]


def misbehave(port: int, until: float) -> None:
    def again_and_again(message: bytes, seconds: float) -> None:
        while time.time() < until:
            with socket.create_connection((HOST, port), 10) as connection:
                with suppress(OSError):
                    connection.sendall(message)
                time.sleep(max(0, min(seconds, until - time.time())))

    clients = [(message, seconds) for message, seconds, copies in ill_behaved() for _ in range(copies)]
    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(again_and_again, *zip(*clients, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--cgroup", type=Path, help="the folder of a cgroup with a memory limit, to run the server in")
    options, message, port = parser.parse_args(), wire.native(inputs_for("forest")), free_port()
    joining = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', options.cgroup] if options.cgroup else []
    with tempfile.TemporaryDirectory() as name:
        onnx.save(onnx.parser.parse_model(EXPAND), (folder := Path(name)) / "expand.onnx")
        numbers, program = count(1), environment("modelpool", modelpool_packages()) / "modelpool"

        def publish() -> None:
            (draft := folder / "forest/.draft").mkdir(parents=True)
            shutil.copy(model_path("forest"), draft / "model.onnx")
            draft.rename(draft.with_name(str(next(numbers))))

        def ask() -> str:
            status, body = server.request("/models/forest/predict", message)
            if status == 200:
                wire.check_outputs(body, expected_outputs("forest"))
            return str(status)

        def shrunk() -> float:
            server.settle()
            server.answer("/shrink", (b"", {}))
            return server.pss_mb()

        publish()
        with running([*joining, program, "serve", "--port", port, folder], port) as server:
            server.first_answer("/readyz")
            ask()
            before, peak, statuses, probes, until = shrunk(), 0.0, Counter(), [], time.time() + options.seconds
            (others := multiprocessing.get_context("spawn").Process(target=misbehave, args=(port, until))).start()
            while time.time() < until:
                statuses[ask()] += 1
                started = time.perf_counter()
                server.answer("/healthz")
                probes.append(time.perf_counter() - started)
                if not len(probes) % 10:
                    peak = max(peak, server.pss_mb())
                if not len(probes) % 200:
                    publish()
                time.sleep(0.02)
            others.join()
            print(
                f"{options.seconds} s and {next(numbers) - 2} swaps: replies by status {dict(statuses)};",
                f"/healthz p99 {np.percentile(probes, 99) * 1e3:.0f} ms;",
                f"{before:.0f} MB before, at most {peak:.0f} MB, and {shrunk():.0f} MB after a shrink",
            )


if __name__ == "__main__":
    main()
