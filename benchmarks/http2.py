"""Loads a gRPC port with h2load, from Debian's nghttp2-client."""

import re
import subprocess
import time
from collections.abc import Sequence

import numpy as np

from benchmarks.process import HOST, Server
from benchmarks.traffic import through_an_ingress
from benchmarks.wire import Message

_CLIENTS = 4
_HEADERS = "-H", "content-type: application/grpc", "-H", "te: trailers"


def first_answer(server: Server, url: str, body: bytes) -> bytes:
    command = "curl", "-s", "--noproxy", HOST, "--http2-prior-knowledge", *_HEADERS, "--data-binary", "@-", url
    while not (reply := subprocess.run(command, input=body, capture_output=True).stdout):
        if server.process.poll() is not None or time.monotonic() - server.started > 120:
            raise RuntimeError("the server gave no answer over gRPC")
        time.sleep(0.2)
    return reply


def load(server: Server, url: str, messages: Sequence[Message], connections: int, seconds: int) -> dict[str, float]:
    """h2load repeats one request, so several copies of it share the connections."""
    clients = []
    for number, (body, headers) in enumerate(through_an_ingress(messages, _CLIENTS)):
        (file := server.scratch / f"body-{number}").write_bytes(body)
        (log := server.scratch / f"times-{number}").unlink(missing_ok=True)
        options = f"-c{connections // _CLIENTS}", f"-D{seconds}", "--warm-up-time=1", f"--log-file={log}", "-d", file
        own = [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
        clients.append((subprocess.Popen(["h2load", *options, *_HEADERS, *own, url], stdout=subprocess.PIPE), log))
    counts = [re.search(rb"(\d+) succeeded, (\d+) failed", one.communicate()[0]).groups() for one, _ in clients]
    succeeded, failed = np.array(counts).astype(int).sum(0).tolist()
    p50, p99 = np.percentile(np.hstack([np.loadtxt(log, usecols=2) for _, log in clients]), [50, 99]) / 1e3
    return {"requests": succeeded, "non_2xx": failed, "seconds": seconds, "p50_ms": p50, "p99_ms": p99}
