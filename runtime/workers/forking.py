"""Fork servers and their children, from the server's side."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_running: weakref.WeakValueDictionary[Hashable, "ForkServer"] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Launch(NamedTuple):
    """Workers that are launched alike share a fork server."""

    threads: int
    preload: tuple[str, ...] = ()
    python: Path | None = None
    """Of a version's own environment."""


class ForkServer:
    """It ends once nothing refers to it."""

    def __init__(self, launch: Launch, variables: dict[str, str], output: int) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.fork_server"]
        if launch.python:
            command = [str(launch.python), "-I", "-B", str(Path(__file__).with_name("boot.py"))]
        self.requests, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*command, *launch.preload],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=variables,
                # Out of reach of the terminal's Ctrl-C. Linux may ignore priorities between whole sessions.
                process_group=0,
            )
        weakref.finalize(self, _stop, self.process, self.requests)


def _stop(process: subprocess.Popen[bytes], requests: socket.socket) -> None:
    requests.close()
    process.kill()
    process.wait()


def fork_server_for(launch: Launch, output: int) -> ForkServer:
    """If one has to be started, what it prints goes to `output`."""
    variables = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(launch.threads))
    if launch.python:
        variables["PATH"] = os.pathsep.join([str(launch.python.parent), *os.get_exec_path()])
    with _lock:
        server = _running.get(key := (launch, frozenset(variables.items())))
        if server is None or server.process.poll() is not None:
            server = _running[key] = ForkServer(launch, variables, output)
        return server


class ForkedProcess:
    """Making it doesn't wait for the fork server, which may still be importing. Any thread may call it."""

    def __init__(self, server: ForkServer, descriptors: Sequence[int], background: bool) -> None:
        from modelpool.runtime.workers import fork_server  # which needs fcntl, and Windows' clients have none

        self.returncode: int | None = None
        self._server: ForkServer | None = server
        self._number, self._pid = fork_server.NUMBER, -1
        self._reading_pid, self._reading_status = threading.Lock(), threading.Lock()
        self._report, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # a dead fork server shows as a worker that ended at once
            priority = fork_server.BACKGROUND if background else fork_server.SERVING
            socket.send_fds(server.requests, [priority], [theirs.fileno(), *descriptors])

    def is_asleep(self) -> bool:
        """Whether its main thread is waiting for something other than a CPU. It doesn't block."""
        with suppress(psutil.Error):
            return self._pid > 0 and psutil.Process(self._pid).status() == psutil.STATUS_SLEEPING
        return False

    def kill(self) -> None:
        if (pid := self._await_pid()) and self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def wait(self) -> None:
        self._await_pid()
        with self._reading_status:
            if self._server is None:
                return
            if (status := self._read()) is None:  # the fork server has died, so nothing would report its end
                self.kill()
                with suppress(subprocess.TimeoutExpired):
                    status = self._server.process.wait(0.5)
            self.returncode, self._server = -signal.SIGKILL if status is None else status, None
            self._report.close()

    def _await_pid(self) -> int:
        """0 if it was never forked."""
        with self._reading_pid:
            if self._pid < 0:
                self._pid = self._read() or 0
            return self._pid

    def _read(self) -> int | None:
        with suppress(OSError):
            if content := self._report.recv(self._number.size, socket.MSG_WAITALL):
                return int(self._number.unpack(content)[0])
        return None
