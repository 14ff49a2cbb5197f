"""Messages between two processes that take turns. Large arrays cross through shared memory."""

import io
import os
import pickle
import select
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from operator import getitem
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

_LARGE = 32 * 1024


def shared_memory() -> int:
    """The descriptor of a file with no name, which can't outlive the processes that hold it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("modelpool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def dumps(message: object, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    pickler = pickle.Pickler(stream := io.BytesIO(), 5, buffer_callback=buffer_callback)
    pickler.dispatch_table = _REDUCERS
    pickler.dump(message)
    return stream.getvalue()


def _reduce_array(array: Any) -> Any:
    """numpy's own pickles are slow for small arrays, and name private modules that an old environment lacks."""
    if array.dtype.kind == "O":
        return _of_objects, (array.shape, array.ravel().tolist())
    if array.dtype.kind not in "fiubUSMm":
        return array.__reduce_ex__(5)
    if array.nbytes < _LARGE:
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))
    return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array.ravel().view(np.uint8)))


def _of_objects(shape: tuple[int, ...], items: list[Any]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _path(text: str) -> Path:
    """Python 3.13 pickles a path under a module that other versions lack."""
    return Path(text)


_REDUCERS: dict[type, Any] = {np.ndarray: _reduce_array, PosixPath: lambda path: (_path, (str(path),))}
_REDUCERS |= dict.fromkeys(np.sctypeDict.values(), lambda scalar: (getitem, (np.asarray(scalar), ())))


class Channel:
    """It owns both descriptors."""

    def __init__(self, socket: int, memory: int) -> None:
        self.connection = Connection(socket)
        self._memory = memory

    def send(self, message: object) -> None:
        large: list[memoryview] = []

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if (content := buffer.raw()).nbytes >= _LARGE:
                large.append(content)
            return content.nbytes < _LARGE

        pickled = dumps(message, keep_inline)
        self._transfer(os.pwritev, large)
        self.connection.send_bytes(pickle.dumps(([content.nbytes for content in large], pickled), 5))

    def has_a_message(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(seconds * 1e3))

    def receive(self) -> Any:
        """Its arrays are the receiver's own. Raises EOFError or OSError if the other end has gone."""
        sizes, pickled = self.connection.recv()
        large = [np.empty(size, np.uint8).data for size in sizes]
        self._transfer(os.preadv, large)
        return pickle.loads(pickled, buffers=large)

    def shrink(self) -> None:
        os.ftruncate(self._memory, 0)

    def close(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            os.close(self._memory)

    def _transfer(self, move: Callable[[int, list[memoryview], int], int], buffers: list[memoryview]) -> None:
        offset = 0
        for rest in buffers:
            while rest:  # one call moves 2 GiB at most
                if not (moved := move(self._memory, [rest], offset)):
                    raise EOFError
                rest, offset = rest[moved:], offset + moved
