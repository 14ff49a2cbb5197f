"""Encodes a caller's values as a request's body."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.runtime.core.npy import write_npy, write_npz
from modelpool.service.formats.json_writer import dumps


def encode(inputs: Any) -> tuple[str, bytes]:
    """The media type and the body. Arrays go as binary, and the rest as JSON, since numpy would guess a list's type."""
    named = isinstance(inputs, Mapping)
    values = {name: _plain(value) for name, value in (inputs if named else {"": inputs}).items()}
    if isinstance(image := values.get(""), bytes):
        return "image/*", image
    if all(isinstance(value, np.ndarray) and not value.dtype.hasobject for value in values.values()):
        return ("application/x-npz", write_npz(values)) if named else ("application/x-npy", write_npy(values[""]))
    try:
        return "application/json", dumps({"inputs": values if named else values[""]})
    except TypeError as error:
        raise InvalidInputError(f"the inputs must be arrays, or lists of numbers, booleans or str: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, Path) for item in value):
        return [*map(_plain, value)]
    if isinstance(value, Path):
        return value.read_bytes()
    return np.asarray(value) if hasattr(value, "__array__") else value
