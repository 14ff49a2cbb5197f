"""Where a worker puts each request's outcome as it ends, in memory that its parent shares.

One message then takes many requests to a worker, and yet a crash or a hang in one of them loses no other's answer.
"""

import os
import pickle
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_START = 1  # after the byte that asks the worker to stop


class Journal:
    """Each side has its own, over one file. The parent's owns the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._position = _START

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
        self.rewind()

    def rewind(self) -> None:
        self._position = _START

    def ask_to_stop(self) -> None:
        """Once this returns, at most the first request that `read` doesn't give will still run."""
        os.pwrite(self.descriptor, b"\1", 0)

    def is_asked_to_stop(self) -> bool:
        return os.pread(self.descriptor, 1, 0) == b"\1"

    def write(self, outcome: object) -> None:
        content = pickle.dumps(outcome, 5)
        rest = memoryview(_LENGTH.pack(len(content)) + content)
        while rest:
            written = os.pwrite(self.descriptor, rest, self._position)
            self._position, rest = self._position + written, rest[written:]

    def read(self) -> list[Any]:
        """The outcomes that have been written whole since the last call."""
        outcomes, size = [], os.fstat(self.descriptor).st_size - self._position
        rest = memoryview(os.pread(self.descriptor, size, self._position) if size > 0 else b"")
        while len(rest) >= _LENGTH.size and len(rest) >= (end := _LENGTH.size + _LENGTH.unpack_from(rest)[0]):
            outcomes.append(pickle.loads(rest[_LENGTH.size : end]))
            self._position, rest = self._position + end, rest[end:]
        return outcomes
