"""Joins JSON requests into one that has all their rows, so that a dialect decodes a batch as it does a request.

Requests can be joined if they have one `form`: the same options, the same inputs and rows of the same length. How a
body is spelt plays no part. The dialect checks everything else, on the joined body.
"""

import math
from collections.abc import Hashable
from typing import Any, TypeAlias

import orjson

Parsed: TypeAlias = tuple[Hashable, int, list[list[Any]], int]
"""A request's form, its number of rows, the lists that grow with its rows, and how many JSON fields it has in all.

A function that gives one raises one of `UNMERGEABLE` for a body that can't be joined.
"""
UNMERGEABLE = (ValueError, TypeError, LookupError, AttributeError)
_FIELDS_WITH_ROWS = ("inputs", "instances", "dataframe_records", "dataframe_split")


def parse_rows(body: dict[str, Any]) -> Parsed:
    """For our own dialect, and those that take its bodies."""
    if len(body) == 1:
        ((name, rows),) = body.items()
        options = b""
    else:
        rows = body[name := min(body.keys() & _FIELDS_WITH_ROWS)]
        options = _text_of({key: value for key, value in body.items() if key != name})
    fields = len(body)
    if type(rows) is dict:
        fields += len(rows)
        if name == "dataframe_split":
            options += _text_of({key: value for key, value in rows.items() if key not in ("data", "index")})
            rows = rows["data"]
        elif len(rows) == 1:
            ((column, rows),) = rows.items()
            options += b"\0" + column.encode()
        else:
            names = sorted(rows)
            columns = [rows[column] for column in names]
            if {*map(type, columns)} != {list} or len({*map(len, columns)}) > 1:
                raise ValueError
            return (name, options, *names, *map(_width, columns)), len(columns[0]), columns, fields
    if type(rows) is not list:
        raise TypeError
    if type(first := rows[0]) is not dict:
        return (name, options, len(first) if type(first) is list else -1), len(rows), [rows], fields
    if len(rows) > 1 and any(record.keys() != first.keys() for record in rows):
        raise ValueError
    return (name, options, frozenset(first)), len(rows), [rows], fields + len(rows) * len(first)


def parse_tensors(body: dict[str, Any]) -> Parsed:
    """For the Open Inference Protocol. A request's `id` is its own, and is not a part of its form."""
    form: list[Hashable] = []
    lists, counts, fields = [], set(), len(body)
    for tensor in sorted(body["inputs"], key=_name_of) if len(body["inputs"]) > 1 else body["inputs"]:
        shape, data = tensor["shape"], tensor["data"]
        is_nested = type(data[0]) is list
        if (
            type(data) is not list
            or type(shape[0]) is not int
            or len(data) != (shape[0] if is_nested else math.prod(shape))
        ):
            raise ValueError
        if len(tensor) > 4:
            form.append(_text_of({key: value for key, value in tensor.items() if key not in ("shape", "data")}))
        form += tensor["name"], tensor["datatype"], is_nested, _text_of(shape[1:])
        lists.append(data)
        counts.add(shape[0])
        fields += len(tensor)
    if len(body) > 1 + ("id" in body):
        form.append(_text_of({key: value for key, value in body.items() if key not in ("inputs", "id")}))
    if not isinstance(body.get("id"), str | None):
        raise TypeError
    (count,) = counts
    return tuple(form), count, lists, fields


def has_each_field_once(text: bytes, body: Any) -> bool:
    """The parser keeps only the last of two fields with one name, where the dialect refuses them."""
    return b"\\u003" not in text and text.count(b":") == orjson.dumps(body).count(b":")


def _text_of(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _name_of(tensor: dict[str, Any]) -> Any:
    return tensor["name"]


def _width(rows: list[Any]) -> int:
    return len(rows[0]) if type(rows[0]) is list else -1
