"""A model's file or folder as a tar stream, for a push. It holds one chunk at a time."""

import base64
import hashlib
import os
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelpool.runtime.core.errors import InvalidInputError

_CHUNK = 2**20


class Package:
    def __init__(self, path: Path) -> None:
        """It reads the files once, since their digest goes in a header."""
        self._files = _in_folder(path) if path.is_dir() else _with_its_own(path)
        digest, self.size = hashlib.sha256(), 0
        for chunk in self:
            digest.update(chunk)
            self.size += len(chunk)
        self.headers = {
            "content-type": "application/x-tar",
            "content-length": str(self.size),
            "content-digest": f"sha-256=:{base64.b64encode(digest.digest()).decode()}:",
        }

    def __iter__(self) -> Iterator[bytes]:
        """tarfile writes and an upload reads, so a pipe joins them. Closing its reading end stops the writer."""
        reading, writing = os.pipe()
        with ThreadPoolExecutor(1) as thread, os.fdopen(reading, "rb") as stream:
            packing = thread.submit(self._pack, writing)
            while chunk := stream.read(_CHUNK):
                yield chunk
        packing.result()

    def _pack(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "wb") as pipe, tarfile.open(fileobj=pipe, mode="w|", dereference=True) as archive:
            for name, path in self._files.items():
                try:
                    archive.add(path, name)
                except OSError as error:
                    raise InvalidInputError(f"{path}: {error.strerror or error}") from error


def _in_folder(folder: Path) -> dict[str, Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    named = {path.relative_to(folder): path for path in sorted(found)}
    return {
        name.as_posix(): path
        for name, path in named.items()
        if not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }


def _with_its_own(path: Path) -> dict[str, Path]:
    from modelpool.runtime.sources.lone_files import as_a_folder
    from modelpool.runtime.sources.manifest import read_lone_file
    from modelpool.runtime.sources.places import HANDLER, PIPELINE

    if not (path := path.absolute()).is_file():
        raise InvalidInputError(f"{path} doesn't exist")
    if path.name.lower() in (HANDLER, PIPELINE, "mlmodel"):
        return _in_folder(path.parent)
    if (manifest := read_lone_file(path)).warning:
        raise InvalidInputError(f"{path.name}: {manifest.warning}, or move the model to another folder")
    return as_a_folder(manifest)
