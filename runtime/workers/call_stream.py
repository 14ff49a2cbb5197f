"""Keeps one of a handler's workers, and sends it calls that overlap."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter
from typing import TypeAlias

from modelpool.runtime.core.errors import HandlerFailedError, ModelpoolError
from modelpool.runtime.core.job import EndedCall
from modelpool.runtime.core.specs import Values
from modelpool.runtime.workers.channel import dumps
from modelpool.runtime.workers.pool import WorkerPool
from modelpool.runtime.workers.worker import log_output

Call: TypeAlias = tuple[str, Values, Sequence[str], float]
"""A method, its inputs and outputs, and a deadline."""
Then: TypeAlias = Callable[[EndedCall], object]


class CallStream:
    """No method blocks but `close`. If its worker ends, later calls go to the one that replaces it."""

    def __init__(self, workers: WorkerPool) -> None:
        self._workers, self._is_closed = workers, False
        self._outbox: SimpleQueue[tuple[Call | None, Then] | None] = SimpleQueue()
        self._link: _Link | None = None
        self._writer = threading.Thread(target=self._write, name="modelpool-calls", daemon=True)
        self._writer.start()
        self.shrink()  # which also starts the worker's loop, for the tasks that `load` has left on it

    def send(self, call: Call, then: Then) -> None:
        """`then` is called once, on another thread."""
        self._outbox.put((call, then))

    def shrink(self) -> None:
        self._outbox.put((None, lambda _: None))

    def replace_worker(self) -> None:
        if link := self._link:
            link.worker.kill()

    def close(self) -> None:
        self._is_closed = True
        self._outbox.put(None)
        self.replace_worker()  # the writer may be waiting for it to read
        self._writer.join()
        self.replace_worker()

    def _write(self) -> None:
        for number, (call, then) in enumerate(iter(self._outbox.get, None)):
            try:
                while not (self._link and self._link.send(number, call, then)):
                    self._link = _Link(self._workers, lambda: self._is_closed)
            except ModelpoolError as error:
                then((perf_counter(), error, perf_counter(), {}))


class _Link:
    def __init__(self, workers: WorkerPool, give_up: Callable[[], bool]) -> None:
        self._workers, self.worker = workers, workers.take(give_up)
        self._awaited: dict[int, Then] = {}
        self._sending, self._has_ended = threading.Lock(), False
        self.worker.send("overlap")
        threading.Thread(target=self._read, name="modelpool-outcomes", daemon=True).start()

    def send(self, number: int, call: Call | None, then: Then) -> bool:
        """False if the worker had ended."""
        with self._sending, suppress(OSError):  # the reader says how it died
            if self._has_ended or not self.worker.is_alive():
                return False
            if call:
                self._awaited[number] = then
            self.worker.channel.connection.send_bytes(dumps(call and (number, *call)))
        return True

    def _read(self) -> None:
        worker = self.worker
        with suppress(EOFError, OSError):
            while True:
                number, ended = worker.channel.connection.recv()
                self._awaited.pop(number)(ended)
                worker.answers += 1
                log_output(worker)
                worker.forget_output()
        failure = f"in a handler, {worker.death()}"
        with self._sending:
            self._has_ended = True
        log_output(worker)
        self._workers.take_back(worker)
        for then in self._awaited.values():
            then((perf_counter(), HandlerFailedError(failure), perf_counter(), {}))
