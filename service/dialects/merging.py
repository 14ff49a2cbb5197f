"""Joins JSON requests into one that has all their rows, so that a dialect decodes a batch as it does a request.

Requests can be joined if they have one `form`: the same options, the same inputs and rows of the same length. How a
body is spelt plays no part. The dialect checks everything else, on the joined body.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from types import NoneType
from typing import Any, TypeAlias

import orjson

from modelpool.service.formats.json_reader import ParsedJson

Mergeable: TypeAlias = tuple[Hashable, int, Any, list[Any]]
"""A request's form, its number of rows, its parsed body, and the parts of that body which hold the rows.

A function that gives one raises one of `UNMERGEABLE` for a body that can't be joined.
"""
UNMERGEABLE = (ValueError, TypeError, LookupError, AttributeError)
_FIELDS_WITH_ROWS = ("inputs", "instances", "dataframe_records", "dataframe_split")


def parse_rows(text: bytes) -> Mergeable:
    """For our own dialect, and those that take its bodies."""
    if (fields := len(body := orjson.loads(text))) == 1:
        ((name, rows),) = body.items()
        options = None
    else:
        rows = body[name := min(body.keys() & _FIELDS_WITH_ROWS)]
        options = _text_of({key: value for key, value in body.items() if key != name})
    form: Hashable = None
    if type(rows) is dict:
        fields += len(rows)
        if name == "dataframe_split":
            form, rows = _text_of({key: one for key, one in rows.items() if key not in ("data", "index")}), rows["data"]
        elif len(rows) == 1:
            ((form, rows),) = rows.items()
        else:
            columns = [rows[column] for column in sorted(rows)]
            if {*map(type, columns)} != {list} or len({*map(len, columns)}) > 1:
                raise ValueError
            _check_each_field_is_once(text, body, fields)
            return (name, options, *sorted(rows), *map(_width, columns)), len(columns[0]), body, columns
    if type(rows) is not list:
        raise TypeError
    if type(first := rows[0]) is not dict:
        row: Hashable = len(first) if type(first) is list else -1
    elif len(rows) == 1 or all(record.keys() == first.keys() for record in rows):
        row, fields = frozenset(first), fields + len(rows) * len(first)
    else:
        raise ValueError
    if text.count(b":") != fields:
        _check_each_field_is_once(text, body, fields)
    return (name, options, form, row), len(rows), body, [rows]


def parse_tensors(text: bytes) -> Mergeable:
    """For the Open Inference Protocol. A request's `id` is its own, and is not a part of its form."""
    form: list[Hashable] = []
    lists, count, fields = [], None, len(body := orjson.loads(text))
    for tensor in sorted(body["inputs"], key=_name_of) if len(body["inputs"]) > 1 else body["inputs"]:
        shape, data = tensor["shape"], tensor["data"]
        is_nested, rows = type(data[0]) is list, shape[0]
        if type(data) is not list or {*map(type, shape)} != {int} or count not in (None, rows):
            raise ValueError
        if len(data) != (rows if is_nested else math.prod(shape)):
            raise ValueError
        if len(tensor) > 4:
            form.append(_text_of({key: value for key, value in tensor.items() if key not in ("shape", "data")}))
        form += tensor["name"], tensor["datatype"], is_nested, tuple(shape[1:])
        lists.append(data)
        count, fields = rows, fields + len(tensor)
    if len(body) > 1 + ("id" in body):
        form.append(_text_of({key: value for key, value in body.items() if key not in ("inputs", "id")}))
    if count is None or count < 1 or not isinstance(body.get("id"), (str, NoneType)):
        raise ValueError
    _check_each_field_is_once(text, body, fields)
    return tuple(form), count, body, lists


def join(parse: Callable[[bytes], Mergeable], texts: Sequence[bytes], parsed: Sequence[Mergeable]) -> ParsedJson:
    # The first is parsed afresh, so that its lists stay as they are in case the batch is halved.
    _, _, body, lists = parse(texts[0])
    for at, joined in enumerate(lists):
        for other in parsed[1:]:
            joined += other[3][at]
    whole = b"".join(texts)
    return ParsedJson(body, b"true" in whole or b"false" in whole)


def _check_each_field_is_once(text: bytes, body: Any, fields_seen: int) -> None:
    """The parser keeps only the last of two fields with one name, where the dialect refuses them."""
    if (colons := text.count(b":")) != fields_seen and (b"\\u003" in text or colons != orjson.dumps(body).count(b":")):
        raise ValueError


def _text_of(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _name_of(tensor: dict[str, Any]) -> Any:
    return tensor["name"]


def _width(rows: list[Any]) -> int:
    return len(rows[0]) if type(rows[0]) is list else -1
