"""A server process on loopback: starting it, loading it with wrk, and reading what it uses."""

import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks import BUILD, HERE
from benchmarks.environments import environment, modelpool_packages
from benchmarks.traffic import for_wrk
from benchmarks.wire import Message

HOST = "127.0.0.1"
CORES = len(os.sched_getaffinity(0))
LOG = BUILD / "server.log"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, process: subprocess.Popen, port: int, scratch: Path) -> None:
        self.process, self.port, self.scratch = process, port, scratch
        self.started = time.monotonic()

    def tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def pss_mb(self) -> float:
        return sum(process.memory_full_info().pss for process in self.tree()) / 1e6

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.tree())

    def request(self, path: str, message: Message | None = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=300)) as connection:
            connection.request("POST" if message else "GET", path, *(message or ()))
            reply = connection.getresponse()
            return reply.status, reply.read()

    def answer(self, path: str, message: Message | None = None) -> bytes:
        status, body = self.request(path, message)
        if status != 200:
            raise RuntimeError(f"{path}: {status} {body[:300]!r}")
        return body

    def json(self, path: str, message: Message | None = None) -> dict:
        return json.loads(self.answer(path, message))

    def first_answer(self, path: str, message: Message | None = None) -> bytes:
        while True:
            try:
                return self.answer(path, message)
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                if self.process.poll() is not None or time.monotonic() - self.started > 120:
                    raise RuntimeError(f"the server gave no answer; see {LOG}") from error
                time.sleep(0.02)

    def settle(self) -> None:
        """Wait until late workers have loaded, and requests that wrk abandoned are done."""
        for _ in range(60):
            before = self.cpu_seconds()
            time.sleep(0.15)
            if self.cpu_seconds() - before < 0.035:
                return

    def wrk(self, path: str, messages: Sequence[Message], connections: int, seconds: int) -> dict[str, float]:
        (file := self.scratch / f"requests-{connections}").write_bytes(
            b"".join(for_wrk(f"{HOST}:{self.port}", path, messages))
        )
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", HERE / "requests.lua"]
        output = subprocess.check_output([*command, f"http://{HOST}:{self.port}", "--", file])
        return json.loads(output.splitlines()[-1])

    def kill(self) -> None:
        for process in self.tree():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.wait()


@contextmanager
def running(command: Sequence[object], port: int, env: dict[str, str] | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, LOG.open("wb") as log:
        homes = dict.fromkeys(("TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME", "BENTOML_HOME", "PYTRITON_HOME"), scratch)
        env = os.environ | homes | (env or {})
        process = subprocess.Popen([*map(str, command)], cwd=scratch, env=env, stdout=log, stderr=log)
        server = Server(process, port, Path(scratch))
        try:
            yield server
        finally:
            server.kill()


@contextmanager
def modelpool(*arguments: object, program: Path | None = None) -> Iterator[Server]:
    """The working tree's server, once it is ready."""
    program, port = program or environment("modelpool", modelpool_packages()) / "modelpool", free_port()
    with running([program, "serve", "--port", port, *arguments], port) as server:
        server.first_answer("/readyz")
        yield server
