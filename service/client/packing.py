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
    """A file goes with what would be served with it: its weights, example, handler and task's files."""
    from modelpool.runtime.engines import companions
    from modelpool.runtime.sources.handler_code import own_modules, wraps_a_model
    from modelpool.runtime.sources.layout import lone_file
    from modelpool.runtime.sources.precedence import is_made_of_steps
    from modelpool.runtime.sources.pretrained import descriptions_of, folder_of

    if not (path := path.absolute()).is_file():
        raise InvalidInputError(f"{path} doesn't exist")
    if is_made_of_steps(path):
        return _in_folder(path.parent)
    file, files = lone_file(path), {f"model{path.suffix.lower()}": path}
    if file.handler is None and wraps_a_model(path.with_name("handler.py")):
        raise InvalidInputError(
            f"it is unclear whether the handler.py beside {path.name} belongs to it; to push both, rename it "
            f"{path.stem}.handler.py, and to push the model alone, move it to another folder"
        )
    for weights in companions(path):
        is_named_inside = path.suffix.lower() == ".onnx"
        files[weights.relative_to(path.parent).as_posix() if is_named_inside else f"model{weights.suffix.lower()}"] = (
            weights
        )
    if file.handler and wraps_a_model(file.handler):
        files |= {"handler.py": file.handler} | {
            one.relative_to(path.parent).as_posix(): one for one in own_modules(file.handler)[1:]
        }
    if described := folder_of(path):
        files |= {one.relative_to(described).as_posix(): one for one in descriptions_of(path) if one.exists()}
    files |= {"MLmodel": mlflow} if (mlflow := path.with_name("MLmodel")).exists() else {}
    files |= {"model.toml": file.settings} if file.settings else {}
    return files | ({"example.npz": file.example} if file.example else {})
