"""Reads and writes numpy's .npy and .npz formats, trusting no size that they declare."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote
from modelpool.runtime.core.specs import MAX_RANK, Array

NPY_MAGIC = b"\x93NUMPY"
NPZ_MAGIC = b"PK\x03\x04"
_LONGEST_HEADER = 10_016


def read_npy(content: bytes) -> Array:
    """A view of the bytes, with no copy."""
    stream = io.BytesIO(content[:_LONGEST_HEADER])
    try:
        first_version = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise InvalidInputError(f"not a valid .npy array: {quote(str(error))}") from error
    if dtype.hasobject:
        raise InvalidInputError("pickled arrays are refused; save strings with dtype=str")
    if dtype.kind not in "biufU" or not dtype.itemsize:
        raise InvalidInputError(f"expected a .npy array of numbers, booleans or str, got {quote(str(dtype))}")
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**48:
        raise InvalidInputError(f"the .npy array has an impossible shape, {quote(shape)}")
    expected, got = math.prod(shape) * dtype.itemsize, len(content) - stream.tell()
    if expected != got:
        raise InvalidInputError(f"a .npy array of {dtype.name} {list(shape)} has {expected} bytes of data, got {got}")
    array = np.frombuffer(content, dtype, offset=stream.tell())
    if dtype.kind == "U" and array.view(dtype.byteorder + "u4").max(initial=0) > 0x10FFFF:
        raise InvalidInputError("the .npy array's strings are not valid Unicode")
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise InvalidInputError("the .npy array's booleans are not all 0 or 1")
    return np.require(array.reshape(shape, order="F" if fortran_order else "C"), requirements="A")


def names_in_npz(content: bytes) -> list[str]:
    with _archive(content) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def unpacked_size(content: bytes) -> int:
    """What `read_npz` would take at most, told without unpacking anything."""
    with _archive(content) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_npz(content: bytes | BinaryIO, max_bytes: float = math.inf) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    with _archive(content) as archive:
        members = archive.infolist()
        if (unpacked := sum(member.file_size for member in members)) > max_bytes:
            raise TooLargeError(f"the .npz unpacks to {unpacked} bytes, over the limit of {max_bytes}")
        for member in members:
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InvalidInputError("the .npz uses a compression that numpy doesn't write")
            if (name := member.filename.removesuffix(".npy")) in arrays:
                raise InvalidInputError(f"the .npz holds {quote(name)} twice")
            with archive.open(member) as file:
                arrays[name] = read_npy(file.read(member.file_size))
    return arrays


@contextmanager
def _archive(content: bytes | BinaryIO) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"not a valid .npz archive: {quote(str(error))}") from error


def write_npy(array: Array) -> bytes:
    stream = io.BytesIO()
    npy_format.write_array(stream, _portable("the array", array), allow_pickle=False)
    return stream.getvalue()


def write_npz(arrays: Mapping[str, Array]) -> bytes:
    """Unlike `numpy.savez`, this takes any name, such as "file"."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=array.nbytes > 2**30) as file:
                npy_format.write_array(file, _portable(name, array), allow_pickle=False)
    return stream.getvalue()


def _portable(name: str, array: Array) -> Array:
    if array.dtype.hasobject:
        if any(text.endswith("\0") for text in array.flat):
            raise InvalidInputError(f"{quote(name)} has a string that ends in NUL, which .npz can't hold; use JSON")
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
