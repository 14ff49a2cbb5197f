"""Loads a gRPC port with h2load, from Debian's nghttp2-client."""

import re
import subprocess
import time

import numpy as np

from benchmarks.process import HOST, Server

_HEADERS = "-H", "content-type: application/grpc", "-H", "te: trailers"


def first_answer(server: Server, url: str, body: bytes) -> bytes:
    command = "curl", "-s", "--noproxy", HOST, "--http2-prior-knowledge", *_HEADERS, "--data-binary", "@-", url
    while not (reply := subprocess.run(command, input=body, capture_output=True).stdout):
        if server.process.poll() is not None or time.monotonic() - server.started > 120:
            raise RuntimeError("the server gave no answer over gRPC")
        time.sleep(0.2)
    return reply


def load(server: Server, url: str, body: bytes, connections: int, seconds: int) -> dict[str, float]:
    (file := server.scratch / "body").write_bytes(body)
    (log := server.scratch / "times").unlink(missing_ok=True)
    options = f"-c{connections}", f"-D{seconds}", "--warm-up-time=1", f"--log-file={log}", "-d", file
    output = subprocess.check_output(["h2load", *options, *_HEADERS, url], text=True)
    succeeded, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", output).groups())
    p50, p99 = np.percentile(np.loadtxt(log, usecols=2), [50, 99]) / 1e3
    return {"requests": succeeded, "non_2xx": failed, "seconds": seconds, "p50_ms": p50, "p99_ms": p99}
