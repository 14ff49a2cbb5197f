"""Reads the server's own events, each of which has one line of data."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.service.errors import STATUSES, UnreachableError

_ERRORS = {code: kind for kind, (_, code) in STATUSES.items()}


def read_results(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Each result's outputs. Raises if the stream ends with an error, or is cut off."""
    unread = bytearray()
    for chunk in chunks:
        unread += chunk
        if b"\n" not in chunk:
            continue
        *events, unread = unread.split(b"\n\n")
        for event in events:
            name, _, text = event.partition(b"data: ")
            data = json.loads(text)
            if name == b"event: done\n":
                return
            if name == b"event: error\n":
                raise _ERRORS.get(data["code"], ModelpoolError)(data["error"])
            yield data["outputs"]
    raise UnreachableError("the stream was cut off before its end")
