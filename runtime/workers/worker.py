"""One worker process, from its parent's side."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import DeadlineExceededError, DeviceError, EngineError, ModelpoolError
from modelpool.runtime.engines.faults import plain
from modelpool.runtime.workers.channel import Channel, shared_memory
from modelpool.runtime.workers.journal import Journal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_OUTPUT = 4096
# ExecuTorch and onert print why they failed, and raise only a code.
_COMPLAINT = re.compile(r"^(?:\[(?!cpuinfo|threadpool)\w+\.cpp:\d+\]|Error during .+? :) (.+)", re.MULTILINE)


class Worker:
    """One thread at a time may `call` or `close`. Any may `kill` or `wait`."""

    def __init__(self, threads: int, background: bool = False) -> None:
        """A `background` one gets the CPU time that serving leaves, and is the first to go if memory runs out."""
        import fcntl  # Windows has none, and its clients import this package

        self.answers, self.journal = 0, Journal(shared_memory())
        ours, theirs = socket.socketpair()
        memory, self._output = shared_memory(), shared_memory()
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
        self.channel = Channel(ours.detach(), memory)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno()), str(memory)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=(theirs.fileno(), memory, self.journal.descriptor),
                env=os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads)),
                # Out of reach of the terminal's Ctrl-C. Linux may ignore priorities between whole sessions.
                process_group=0,
            )
        if background:
            os.setpriority(os.PRIO_PROCESS, self._process.pid, 19)
            with suppress(OSError):
                Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")

    def call(self, what: str | type, *arguments: Any, give_up: Callable[[], bool] = lambda: False) -> Any:
        """The first call gives a class to make, or its `module:Name`; later ones name methods. Giving up kills it."""
        self.send(what, *arguments)
        return self.answer(give_up)

    def send(self, what: str | type, *arguments: Any) -> None:
        if os.lseek(self._output, 0, os.SEEK_END):
            os.ftruncate(self._output, 0)
        try:
            self.channel.send((what, arguments))
        except (EOFError, OSError):
            self.kill()  # `answer` says how it died
        except BaseException:  # half a message would spoil the next
            self.kill()
            raise

    def answer(self, give_up: Callable[[], bool]) -> Any:
        try:
            while not self.channel.has_a_message(_SECONDS_BETWEEN_LOOKS):
                if give_up():
                    raise DeadlineExceededError("the engine's worker process took too long, and was stopped")
            answer = self.channel.receive()
        except (EOFError, OSError):
            answer = EngineError(f"the engine's worker process died ({self._fate()})")
            if self._process.returncode == -signal.SIGKILL:  # which is how the system ends one for want of memory
                answer.__cause__ = MemoryError()
        except BaseException:  # its answer would reach the next caller
            self.kill()
            raise
        if isinstance(answer, DeviceError):
            self.kill()
        if isinstance(answer, ModelpoolError):
            raise self._explained(answer)
        self.answers += 1
        return answer

    def output(self) -> str:
        """The end of what it printed during the last call."""
        size = os.lseek(self._output, 0, os.SEEK_END)
        return (
            os.pread(self._output, _MOST_OUTPUT, max(0, size - _MOST_OUTPUT)).decode(errors="replace") if size else ""
        )

    def is_alive(self) -> bool:
        return self._process.returncode is None

    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        if self._process.stdin and not self._process.stdin.closed:
            self._process.stdin.close()
            self.channel.close()
            for descriptor in (self._output, self.journal.descriptor):
                os.close(descriptor)

    def _fate(self) -> str:
        self.kill()
        status = self._process.returncode
        return signal.strsignal(-status) or "a signal" if status < 0 else f"exit status {status}"

    def _explained(self, error: ModelpoolError) -> ModelpoolError:
        output = self.output()
        if isinstance(error, EngineError) and output:
            logger.error("a worker failed, after printing: %s", output)
        complaint = _COMPLAINT.search(output)
        if complaint:
            error.args = (f"{error} ({plain(complaint[1])})",)
        return error
