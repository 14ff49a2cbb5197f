"""JSON bodies that differ only in their tensors' numbers.

A dialect reads one of them and writes one reply. The numbers of all the others are read and written at once.
"""

import re
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from modelpool.runtime.specs import Values
from modelpool.runtime.values import Unconverted
from modelpool.service.codecs.call import JSON_TYPE, Headers, Reply
from modelpool.service.codecs.json_reader import read_numbers
from modelpool.service.codecs.json_writer import dumps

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


def write_all(write: Callable[[Values], Reply], outputs: Values, count: int) -> tuple[Headers, list[bytes]]:
    """The replies to `count` requests, from their outputs stacked. Raises if their headers would differ."""
    rows = len(next(iter(outputs.values()))) // count
    replies = (
        write({name: value[at : at + rows] for name, value in outputs.items()}) for at in range(0, count * rows, rows)
    )
    headers, first = next(replies)
    if headers == [JSON_TYPE] and (bodies := _fill_in(first, outputs, count)):
        return headers, bodies
    others = list(replies)
    if any(own != headers for own, _ in others):
        raise ValueError("the replies have different headers")
    return headers, [first, *(body for _, body in others)]


def _fill_in(first: bytes, outputs: Values, count: int) -> list[bytes] | None:
    """The first reply with each request's numbers. None unless its arrays are just the outputs, one for one."""
    parts, columns = _ARRAY.split(first.replace(b"%", b"%%")), []
    if len(parts) != 2 * len(outputs) + 1:
        return None
    for place, array in zip(range(1, len(parts), 2), outputs.values(), strict=True):
        if type(array) is not np.ndarray or not array.size or array.dtype.hasobject:
            return None
        depth = len(parts[place]) - len(parts[place].lstrip(b"["))  # a dialect writes an array flat or nested
        text = dumps(array.reshape(count, -1, *array.shape[1:depth]))
        columns.append(text[1 + depth : -1 - depth].split(b"]" * depth + b"," + b"[" * depth))
        parts[place] = b":" + b"[" * depth + b"%b" + b"]" * depth
    replies = [*map(b"".join(parts).__mod__, zip(*columns, strict=True))]
    return replies if len(replies) == count and replies[0] == first else None
