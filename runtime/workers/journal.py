"""Where a worker puts each request's outcome as it ends, in memory that its parent shares.

One message then takes many requests to a worker, and yet a crash or a hang in one of them loses no other's answer.
"""

import mmap
import os
import pickle
import struct

import numpy as np

from modelpool.runtime.core.job import EndedCall
from modelpool.runtime.workers.channel import dumps

_LENGTH = struct.Struct("<Q")
# The places of how far it is written, of the parent's request to stop, and of the first outcome.
_END, _STOP, _START = 0, 8, 16
_USUAL_SIZE, _SMALL = 256 * 1024, 4096


class Journal:
    """Each side has its own, over one file. Only what lies beyond the usual size costs a system call."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._position = descriptor, _START
        os.ftruncate(descriptor, _USUAL_SIZE)
        self._memory = mmap.mmap(descriptor, _USUAL_SIZE)

    def clear(self) -> None:
        if self._position > _USUAL_SIZE:
            os.ftruncate(self.descriptor, _USUAL_SIZE)
        self._memory[:_START] = bytes(_START)
        self.rewind()

    def rewind(self) -> None:
        self._position = _START

    def ask_to_stop(self) -> None:
        """Once this returns, at most the first request that `read` doesn't give will still run."""
        self._memory[_STOP] = 1

    def is_asked_to_stop(self) -> bool:
        return bool(self._memory[_STOP])

    def write(self, outcome: EndedCall) -> None:
        content = _encoded(outcome)
        content = _LENGTH.pack(len(content)) + content
        if (end := self._position + len(content)) <= _USUAL_SIZE:
            self._memory[self._position : end] = content
        else:
            rest = memoryview(content)
            while rest:
                rest = rest[os.pwrite(self.descriptor, rest, end - len(rest)) :]
        self._position = end
        self._memory[_END:_STOP] = _LENGTH.pack(end)

    def is_short(self) -> bool:
        return bool(_LENGTH.unpack_from(self._memory, _END)[0] <= _USUAL_SIZE)

    def read(self) -> list[EndedCall]:
        """The outcomes that have been written since the last call."""
        start, end, outcomes = self._position, max(self._position, _LENGTH.unpack_from(self._memory, _END)[0]), []
        rest = memoryview(
            self._memory[start:end] if end <= _USUAL_SIZE else os.pread(self.descriptor, end - start, start)
        )
        while rest:
            size = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
            outcomes.append(_decoded(rest[_LENGTH.size : size]))
            rest = rest[size:]
        self._position = end
        return outcomes


def _encoded(call: EndedCall) -> bytes:
    """The usual outcome, a few small arrays of numbers, goes as plain values, which take a fifth of the time."""
    started, outcome, ended, step_ends = call
    arrays = []
    for name, value in outcome.items() if type(outcome) is dict else ():
        if type(value) is not np.ndarray or value.dtype.isbuiltin != 1 or value.dtype.hasobject or value.size > _SMALL:
            return dumps(call)
        arrays.append((name, value.shape, value.dtype.char, value.tobytes()))
    return pickle.dumps((started, arrays or outcome, ended, step_ends), 5)


def _decoded(content: memoryview) -> EndedCall:
    started, outcome, ended, step_ends = pickle.loads(content)
    if type(outcome) is list:
        outcome = {name: np.ndarray(shape, dtype, data) for name, shape, dtype, data in outcome}
    return started, outcome, ended, step_ends
