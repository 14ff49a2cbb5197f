"""One worker process, from its parent's side."""

import logging
import os
import re
import signal
import socket
from collections.abc import Callable
from typing import Any

from modelpool.runtime.core.errors import DeadlineExceededError, DeviceError, EngineError, ModelpoolError
from modelpool.runtime.engines.faults import plain
from modelpool.runtime.workers.channel import Channel, shared_memory
from modelpool.runtime.workers.forking import ForkedProcess, ForkServer, Launch, fork_server_for
from modelpool.runtime.workers.journal import Journal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_OUTPUT = 4096
# ExecuTorch and onert print why they failed, and raise only a code.
_COMPLAINT = re.compile(r"^(?:\[(?!cpuinfo|threadpool)\w+\.cpp:\d+\]|Error during .+? :) (.+)", re.MULTILINE)


class Worker:
    """One thread at a time may `call` or `close`. Any may `kill` or `wait`."""

    def __init__(self, launch: Launch, background: bool = False) -> None:
        """A `background` one gets the CPU time that serving leaves, and is the first to go if memory runs out."""
        import fcntl  # Windows has none, and its clients import this package

        self.answers, self.journal = 0, Journal(shared_memory())
        (ours, theirs), (self._lifeline, its_input) = socket.socketpair(), socket.socketpair()
        memory, self._output = shared_memory(), shared_memory()
        fcntl.fcntl(self._output, fcntl.F_SETFL, os.O_APPEND)
        self.channel = Channel(ours.detach(), memory)
        with theirs, its_input:
            self.fork_server: ForkServer | None = fork_server_for(launch, self._output)
            descriptors = its_input.fileno(), self._output, theirs.fileno(), memory, self.journal.descriptor
            self._process = ForkedProcess(self.fork_server, descriptors, background)

    def call(self, what: str | type, *arguments: Any, give_up: Callable[[], bool] = lambda: False) -> Any:
        """The first call gives a class to make, or its `module:Name`; later ones name methods. Giving up kills it."""
        self.send(what, *arguments)
        return self.answer(give_up)

    def send(self, what: str | type, *arguments: Any) -> None:
        if self.answers:  # before that, its fork server may be saying why it can't start
            self.forget_output()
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
            answer = self.death()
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

    def forget_output(self) -> None:
        if os.lseek(self._output, 0, os.SEEK_END):
            os.ftruncate(self._output, 0)

    def is_asleep(self) -> bool:
        return self._process.is_asleep()

    def is_alive(self) -> bool:
        return self._process.returncode is None

    def wait(self) -> None:
        self._process.wait()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        if not self.channel.connection.closed:
            self._lifeline.close()
            self.channel.close()
            for descriptor in (self._output, self.journal.descriptor):
                os.close(descriptor)
        self.fork_server = None

    def death(self) -> EngineError:
        """Says how it ended, once its channel has closed."""
        self.kill()
        status = self._process.returncode or 0
        fate = signal.strsignal(-status) or "a signal" if status < 0 else f"exit status {status}"
        error = EngineError(f"the engine's worker process died ({fate})")
        if status == -signal.SIGKILL:  # which is how the system ends one for want of memory
            error.__cause__ = MemoryError()
        return error

    def _explained(self, error: ModelpoolError) -> ModelpoolError:
        output = self.output()
        if isinstance(error, EngineError) and output:
            logger.error("a worker failed, after printing: %s", output)
        complaint = _COMPLAINT.search(output)
        if complaint:
            error.args = (f"{error} ({plain(complaint[1])})",)
        return error


def log_output(worker: Worker) -> None:
    if text := worker.output().strip():
        logger.info("a handler printed: %s", text)
