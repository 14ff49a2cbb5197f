"""A Model whose clones are worker processes."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, cast

from modelpool.runtime.core.errors import (
    ConflictError,
    DeadlineExceededError,
    EngineError,
    LoadError,
    ModelpoolError,
    quote,
)
from modelpool.runtime.core.job import EndedCall
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.tracing import Operator, Profile
from modelpool.runtime.engines import PYTHON, Engine
from modelpool.runtime.engines.contract import LoadOptions, Model, Runner
from modelpool.runtime.workers.call_stream import CallStream
from modelpool.runtime.workers.forking import Launch
from modelpool.runtime.workers.hosted import Calls, HostedModel
from modelpool.runtime.workers.pool import LONGEST_START, WorkerPool
from modelpool.runtime.workers.private_copy import PrivateCopy
from modelpool.runtime.workers.state_check import remembers
from modelpool.runtime.workers.worker import Worker, log_output

# A worker takes seconds to replace, so a run that nobody wants any more gets this long to end by itself.
_GRACE = 2
_GRACE_OF_AN_ONLY_WORKER = 60  # since it holds other callers' state too
_LOANS = count(1)


class RemoteModel(Model):
    def __init__(self, engine: Engine, source: Path | bytes, options: LoadOptions, phases: Phases) -> None:
        with phases("verify"):
            self._copy = PrivateCopy(source, engine.usual_suffix, options.cache, options.files)
        self._environment = environment = options.environment
        python = environment.executable if environment else None
        launch = Launch(options.threads, (HostedModel.__module__, *engine.preload), python)
        options = replace(options, files=(), home=self._copy.path.parent, environment=None, environments=None)
        start = partial(
            _start, launch, engine, self._copy.path, replace(options, cache=None) if environment else options
        )
        first = start(lambda: False)
        self._fork_server = first.fork_server  # kept, so that a worker that crashes is replaced quickly
        attributes, milliseconds = first.call("describe")
        vars(self).update(attributes)
        self.has_one_worker |= any(method.keeps_state for method in self.methods.values())
        # ONNX Runtime maps its weights only from the cache.
        self.shares_weights &= engine.needs_workers or (engine.name == "onnxruntime" and options.cache is not None)
        for name, taken in milliseconds.items():
            phases.milliseconds[name] = round(phases.milliseconds.get(name, 0) + taken, 3)
        # With its imports shared, a worker starts quickly enough to wait until it is needed.
        self.workers = WorkerPool(first, start, on_demand=bool(engine.requires))
        self._stop_workers = weakref.finalize(self, self.workers.resize, 0)
        self.hides_state = {name: False for name, one in self.methods.items() if self.keeps_no_state or one.keeps_state}
        """For each method, once its first run has shown: whether it has state that the engine can't keep apart."""
        self._clones = 0
        self._lock = threading.Lock()

    def runner(self) -> Runner:
        self.count_clones(+1)
        return RemoteRunner(self)

    def count_clones(self, change: int) -> None:
        with self._lock:
            self._clones += change
            self.workers.resize(1 if self.has_one_worker else max(1, self._clones))

    def plan(self, method: str) -> list[Operator]:
        with self.workers.borrow() as worker:
            return cast(list[Operator], worker.call("plan", method))

    def crossing(self, method: str, fewer: Values, more: Values) -> str | None:
        with self.workers.borrow() as worker:
            return cast(str | None, worker.call("crossing", method, fewer, more))

    def prepare(self, method: str) -> None:
        with self.workers.borrow() as worker:
            worker.call("prepare", method)

    def shrink(self) -> None:
        self.workers.free_memory("shrink")

    def close(self) -> None:
        self._stop_workers()
        self._copy.close()
        self._fork_server = self._environment = None


def _start(launch: Launch, engine: Engine, path: Path, options: LoadOptions, unwanted: Callable[[], bool]) -> Worker:
    worker, deadline = Worker(launch), monotonic() + LONGEST_START
    is_a_handler = engine.name == PYTHON.name
    try:
        worker.call(HostedModel, engine, path, options, give_up=lambda: unwanted() or monotonic() > deadline)
    except BaseException as error:
        if is_a_handler:
            log_output(worker)
        worker.close()
        if isinstance(error, EngineError | DeadlineExceededError):
            cause = f"{path.name}:" if is_a_handler else "it may be damaged:"
            raise LoadError(f"{cause} while loading it, {error}") from error
        raise
    if is_a_handler:
        log_output(worker)
    return worker


class SentCalls:
    """It holds a worker until `collect` returns."""

    def __init__(self, workers: WorkerPool, calls: Sequence[Calls], give_up: Callable[[], bool]) -> None:
        self._workers, self.worker = workers, (worker := workers.take(give_up))
        try:
            worker.journal.clear()
            worker.send("run_each", calls)
        except BaseException:
            workers.take_back(worker)
            raise

    def collect(self, ended: list[EndedCall], is_overdue: Callable[[], bool]) -> None:
        """Adds to `ended` as the calls end. The last may be left out.

        `is_overdue` is asked only while a call is slow. By then no later call will begin, and True kills the worker.
        """
        journal = self.worker.journal

        def give_up() -> bool:
            journal.ask_to_stop()
            ended.extend(journal.read())
            return is_overdue()

        try:
            self.worker.answer(give_up)
        finally:
            try:
                ended.extend(journal.read())
                log_output(self.worker)
            finally:
                self._workers.take_back(self.worker)


class RemoteRunner(Runner):
    def __init__(self, model: RemoteModel) -> None:
        self._model = model
        self._abandoned_at = math.inf
        self._worker: Worker | None = None
        """The one that it last called."""
        self._loan = 0
        """The number of its own state in the worker, once it has run a method that keeps one."""

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        what = "run_on_loan" if self._model.methods[method].keeps_state else "run"
        return cast(Values, self._call(what, method, inputs, outputs))

    def trace(self, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, Profile]:
        """Timing takes several runs, so a method that keeps state is timed on a spare one."""
        results, profile = self._call("trace", method, inputs, outputs)
        return self.run(method, inputs, outputs) if self._model.methods[method].keeps_state else results, profile

    def send_calls(self, calls: Sequence[Calls], give_up: Callable[[], bool]) -> "SentCalls":
        """Sends a handler's calls in one message. `give_up` is asked if no worker is free."""
        self._worker = None
        self._worker = (sent := SentCalls(self._model.workers, calls, give_up)).worker
        return sent

    def stream_calls(self) -> CallStream:
        return CallStream(self._model.workers)

    def is_waiting(self) -> bool:
        return (worker := self._worker) is not None and worker.is_asleep()

    def clear_intermediates(self) -> None:
        self._model.workers.free_memory("clear_intermediates")

    def interrupt(self) -> None:
        self._abandoned_at = min(self._abandoned_at, monotonic())

    def close(self) -> None:
        if self._loan:
            with suppress(ModelpoolError), self._model.workers.borrow() as worker:  # a dead worker holds no state
                worker.call("take_back", self._loan)
        self._model.count_clones(-1)

    def _call(self, what: str, method: str, inputs: Values, outputs: Sequence[str]) -> Any:
        model, self._abandoned_at, self._worker = self._model, math.inf, None
        with model.workers.borrow(lambda: monotonic() > self._abandoned_at) as worker:
            self._worker = worker
            grace = _GRACE_OF_AN_ONLY_WORKER if model.has_one_worker else _GRACE
            call = partial(worker.call, give_up=lambda: monotonic() > self._abandoned_at + grace)
            if method not in model.hides_state:
                spec = model.methods[method]
                changes = remembers(lambda values: call("run", method, values, spec.output_names), spec, inputs)
                model.hides_state[method] = changes and not call("draws_at_random", method)
            if model.hides_state[method]:
                raise ConflictError(f"method {quote(method)} keeps state between runs, so requests would mix")
            if what != "run_on_loan":
                return call(what, method, inputs, outputs)
            if not self._loan:
                self._loan = next(_LOANS)
                call("lend", self._loan)
            results, self.state_bytes = call(what, self._loan, method, inputs, outputs)
            return results
