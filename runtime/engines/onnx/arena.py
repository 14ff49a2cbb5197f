"""The scratch memory that all ONNX Runtime sessions in the process share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from modelpool.runtime.core.errors import LoadError, TooLargeError
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.engines.onnx import graph, profile
from modelpool.runtime.engines.onnx.sessions import open_session

Result = TypeVar("Result")
_OVER_THE_CAP = "is smaller than requested bytes"
_NOTHING = {"x": np.empty(0, np.float32)}  # so that the run itself takes nothing from the arena


class Arena:
    """ONNX Runtime frees and reports an arena only during a run, so this one has a model of its own to run."""

    def __init__(self, cap: int | None) -> None:
        self.cap = cap
        kind = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(kind, ort.OrtArenaCfg({"max_mem": cap or 0}))
        self._model = graph.one_operator_model()
        self._session = open_session(self._model, LoadOptions(), optimised=True)
        self._lock = _SharedLock()

    def shrink(self) -> None:
        """Frees every region that no run is using."""
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._session.run(None, _NOTHING, options)

    def idle_bytes(self) -> int:
        with profile.recording(self._model, LoadOptions()) as session:
            session.run(None, _NOTHING)
            (event,), _ = profile.last_run(session)
        return int(event["args"]["mem_arena_held"]) - int(event["args"]["mem_bytes_in_use"])

    def within_cap(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """A call that hits the cap may have been crowded out, so it gets another try with the arena to itself."""
        if self.cap is None:
            return call(*arguments)
        for turn in (self._lock.shared, self._lock.alone):
            with turn():
                if turn == self._lock.alone:
                    self.shrink()
                try:
                    return call(*arguments)
                except Exception as error:
                    if _OVER_THE_CAP not in str(error):
                        raise
        raise TooLargeError(f"it needs more scratch memory than the limit of {self.cap} bytes (--max-scratch)")


class _SharedLock:
    """A readers-writer lock. A thread that waits to hold it alone blocks new sharers."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._changed = threading.Condition()
        self._inside = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)
            yield


_arena: Arena | None = None
_making = threading.Lock()


def shared_arena(cap: int | None) -> Arena:
    global _arena
    with _making:
        _arena = _arena or Arena(cap)
    if cap not in (None, _arena.cap):
        raise LoadError("max_scratch is one limit for the whole process, and must be set for its first ONNX model")
    return _arena
