"""JSON bodies that differ only in their tensors' numbers.

A dialect reads one of them and writes one reply. The numbers of all the others are read and written at once.
"""

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import Unconverted
from modelpool.service.dialects.call import JSON_TYPE, Headers, Reply
from modelpool.service.formats.json_reader import read_numbers
from modelpool.service.formats.json_writer import dumps

# A field's array of numbers, unless it is a shape in the Open Inference Protocol.
_ARRAY = re.compile(rb':(?<!"shape":)\s*+(\[[^":{}]*\])')
_NUMERALS = b"-+.0123456789eE"


def outline(body: bytes) -> tuple[Hashable, list[bytes]]:
    """All of a body but the numbers in its arrays, and the text of those arrays."""
    parts = _ARRAY.split(body)
    return (body.translate(None, _NUMERALS), *parts[::2]), parts[1::2]


def stack(first: Values, arrays: Sequence[list[bytes]]) -> Values | None:
    """The inputs of bodies that have one outline, along their first axis. `first` are those of one such body.

    None unless the arrays are just the inputs, one for one. Raises if a number is malformed.
    """
    if len(first) != len(arrays[0]):
        return None
    stacked = {}
    for (name, one), texts in zip(first.items(), zip(*arrays, strict=True), strict=True):
        if type(one) is not Unconverted or not one.shape or name.endswith("shape"):
            return None
        buffer = read_numbers(b"[%b]" % b",".join(texts), one.spec)
        if buffer.size != len(texts) * one.buffer.size:
            return None
        shape = (len(texts) * one.shape[0], *one.shape[1:])
        stacked[name] = Unconverted(one.spec, shape, buffer, one.dtype, buffer.size // one.dtype.itemsize)
    return stacked


class ReplyWriter:
    """Writes the replies to stacked requests of one outline, by putting their numbers into an earlier reply."""

    def __init__(self) -> None:
        self._shapes: list[tuple[int, ...]] = []
        self._template = b""
        self._depths: list[int] = []
        """How deeply the dialect nests each output."""

    def write(self, write_one: Callable[[Values], Reply], outputs: Values, count: int) -> tuple[Headers, list[bytes]]:
        """Raises if the replies' headers would differ."""
        shapes = [getattr(value, "shape", ())[1:] for value in outputs.values()]
        if self._template and shapes == self._shapes:
            return [JSON_TYPE], self._fill_in(outputs, count)
        rows = len(next(iter(outputs.values()))) // count
        starts = range(0, count * rows, rows)
        replies = [write_one({name: value[at : at + rows] for name, value in outputs.items()}) for at in starts]
        headers, bodies = replies[0][0], [body for _, body in replies]
        if any(own != headers for own, _ in replies):
            raise ValueError("the replies have different headers")
        self._shapes, self._template = shapes, b""
        if headers == [JSON_TYPE] and all(
            type(one) is np.ndarray and one.dtype.kind in "fiub" and one.size for one in outputs.values()
        ):
            self._learn(outputs, bodies)
        return headers, bodies

    def _learn(self, outputs: Values, bodies: list[bytes]) -> None:
        """Keeps a template only if the arrays in a reply are the outputs, one for one, and it gives these replies."""
        parts = _ARRAY.split(bodies[0].replace(b"%", b"%%"))
        self._depths = [len(array) - len(array.lstrip(b"[")) for array in parts[1::2]]
        parts[1::2] = [b":" + b"[" * depth + b"%b" + b"]" * depth for depth in self._depths]
        if len(self._depths) == len(outputs):
            self._template = b"".join(parts)
            if self._fill_in(outputs, len(bodies)) != bodies:
                self._template = b""

    def _fill_in(self, outputs: Values, count: int) -> list[bytes]:
        columns = []
        for array, depth in zip(outputs.values(), self._depths, strict=True):
            text = dumps(array.reshape(count, -1, *array.shape[1:depth]))
            columns.append(text[1 + depth : -1 - depth].split(b"]" * depth + b"," + b"[" * depth))
        return [*map(self._template.__mod__, zip(*columns, strict=True))]
