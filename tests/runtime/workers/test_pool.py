"""The workers, with workers that are only threads' events, and pauses that take no time."""

import threading

import pytest

from modelpool.runtime import ClosedError, LoadError, NotReadyError
from modelpool.runtime.workers.pool import WorkerPool
from support.server import eventually


class FakeWorker:
    def __init__(self):
        self.answers, self._ended = 0, threading.Event()
        self.wait, self.close = self._ended.wait, self._ended.set

    def is_alive(self):
        return not self._ended.is_set()


class Starter:
    def __init__(self, failures=0):
        self.failures, self.workers = failures, []

    def __call__(self, _):
        if self.failures:
            self.failures -= 1
            raise LoadError("no memory")
        self.workers.append(FakeWorker())
        return self.workers[-1]


def skip_pauses(workers):
    """Returns the list of the pauses that the workers would have made."""
    pauses, wait_for = [], workers._change.wait_for
    workers._change.wait_for = lambda done, seconds: pauses.append(seconds) or wait_for(done, 0.001)
    return pauses


def test_it_grows_shrinks_and_closes():
    workers = WorkerPool(first := FakeWorker(), start := Starter())
    workers.resize(3)
    with workers.borrow() as a, workers.borrow() as b, workers.borrow() as c:
        assert {a, b, c} == {first, *start.workers}
        workers.resize(1)
        assert all(worker.is_alive() for worker in (a, b, c))
    assert sum(worker.is_alive() for worker in (a, b, c)) == 1
    workers.resize(0)
    with pytest.raises(ClosedError), workers.borrow():
        pass


def test_a_worker_that_has_answered_is_replaced_at_once_and_failed_starts_ever_more_slowly():
    workers = WorkerPool(FakeWorker(), start := Starter(failures=9))
    pauses = skip_pauses(workers)
    with workers.borrow() as worker:
        worker.answers += 1
        worker.close()
    eventually(lambda: start.workers)
    assert pauses == pytest.approx([0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10])
    workers.resize(0)


def test_callers_are_told_why_no_worker_starts():
    workers = WorkerPool(first := FakeWorker(), Starter(failures=10**9))
    skip_pauses(workers)
    with workers.borrow():
        first.close()
    with pytest.raises(NotReadyError, match="no memory"), workers.borrow():
        pass
    workers.resize(0)
