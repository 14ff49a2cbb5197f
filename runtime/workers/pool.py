"""Keeps a number of workers alive, and lends them out."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from modelpool.runtime.core.errors import ClosedError, DeadlineExceededError, EngineError, ModelpoolError, NotReadyError
from modelpool.runtime.workers.worker import Worker

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10
LONGEST_START, _LONGEST_SHRINK = 600, 30


class WorkerPool:
    """Any thread may call it. A caller takes whichever worker is free, so a slow start holds nobody up."""

    def __init__(self, first: Worker, start: Callable[[Callable[[], bool]], Worker], on_demand: bool = False) -> None:
        """`start` makes a worker, unless the function that it is given says that none is wanted any more.

        With `on_demand`, a further worker starts only once a caller has found all the others busy.
        """
        self._start, self._on_demand = start, on_demand
        self._change = threading.Condition()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._wanted = self._most = 1
        self._places = 0
        """Each has a thread, and a worker that is running, starting or awaited."""
        self._fault: str | None = None
        self._add_place(first)

    def resize(self, wanted: int) -> None:
        """Spare workers that are idle have ended when this returns. 0 closes the workers."""
        with self._change:
            self._most = wanted
            self._want(min(wanted, self._wanted) if self._on_demand else wanted)
            self._dismiss_spares()
            self._change.notify_all()

    @contextmanager
    def borrow(self, give_up: Callable[[], bool] = lambda: False) -> Iterator[Worker]:
        worker = self.take(give_up)
        try:
            yield worker
        finally:
            self.take_back(worker)

    def take(self, give_up: Callable[[], bool]) -> Worker:
        """`give_up` is asked before any wait."""
        with self._change:
            while not self._idle:
                if not self._wanted:
                    raise ClosedError("this Program is closed")
                if self._fault is not None and not self._busy:
                    raise NotReadyError(f"the model's worker can't be restarted: {self._fault}")
                if self._wanted <= len(self._busy) < self._most:
                    self._want(self._wanted + 1)
                if give_up():
                    raise DeadlineExceededError("no worker came free in time")
                self._change.wait(_FIRST_PAUSE)
            self._busy.add(worker := self._idle.pop())
        return worker

    def free_memory(self, how: str) -> None:
        """Calls that method in each idle worker."""
        deadline = monotonic() + _LONGEST_SHRINK
        for worker in self._each_idle():
            with suppress(EngineError, DeadlineExceededError):  # a dead worker holds no memory
                worker.call(how, give_up=lambda: monotonic() > deadline)
                worker.channel.shrink()

    def _each_idle(self) -> Iterator[Worker]:
        for worker in list(self._idle):
            with self._change:
                if worker not in self._idle:
                    continue
                self._idle.remove(worker)
                self._busy.add(worker)
            try:
                yield worker
            finally:
                self.take_back(worker)

    def take_back(self, worker: Worker) -> None:
        with self._change:
            self._busy.discard(worker)
            if worker.is_alive():
                self._idle.append(worker)
            else:
                worker.close()
            self._dismiss_spares()
            self._change.notify_all()

    def _dismiss_spares(self) -> None:
        while self._idle and len(self._idle) + len(self._busy) > self._wanted:
            self._idle.pop(0).close()

    def _want(self, wanted: int) -> None:
        self._wanted = wanted
        while self._places < wanted:
            self._add_place(None)

    def _add_place(self, worker: Worker | None) -> None:
        self._places += 1
        threading.Thread(target=self._supervise, args=[worker], name="modelpool-supervise", daemon=True).start()

    def _supervise(self, worker: Worker | None) -> None:
        pause = 0.0
        while True:
            try:
                worker = worker or self._start(lambda: not self._wanted)
            except (ModelpoolError, OSError) as error:
                fault, answered = str(getattr(error, "strerror", error)), False
                if self._wanted:
                    logger.error("a worker can't start: %s", fault)
                self._fault = fault if pause > _FIRST_PAUSE else None  # callers wait out a mishap or two
            else:
                self._fault = None
                answered = self._outlive(worker)
            # Only workers that die before any useful work are slowed, or one bad request could hold up the rest.
            worker, pause = None, 0 if answered else min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            with self._change:
                if self._change.wait_for(lambda: self._places > self._wanted, pause):
                    self._places -= 1
                    return
            logger.warning("a worker has ended, and is being replaced")

    def _outlive(self, worker: Worker) -> bool:
        """Lends the worker out until it ends. Returns whether it answered anyone."""
        at_start = worker.answers
        self.take_back(worker)
        worker.wait()
        with self._change:
            if worker in self._idle:
                self._idle.remove(worker)
                worker.close()
        return worker.answers > at_start
