"""A model's optimised form on disk: what the cache keeps, what plans list, and what traces run."""

import tempfile
import threading
from pathlib import Path

import onnxruntime as ort

from modelpool.runtime.core.errors import ConflictError
from modelpool.runtime.engines.onnx.divisions import with_checks
from modelpool.runtime.engines.onnx.graph import external_files
from modelpool.runtime.engines.onnx.sessions import save_optimised
from modelpool.runtime.engines.onnx.staging import staged
from modelpool.runtime.system.cache import Cache, Entry
from modelpool.runtime.system.fingerprint import cpu_identity, digest

_GRAPH = "model.onnx"
_FORMAT = 4


class OptimisedCopy:
    """The optimised graph, in the load cache or a temporary folder. Any thread may call it."""

    def __init__(self, source: Path | bytes, for_cpu: bool) -> None:
        self._source = source
        self._for_cpu = for_cpu
        self._digest = self._digest_now()
        self._entry: Entry | None = None
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._lock = threading.Lock()

    def keep_in(self, cache: Cache) -> Path:
        key = (_FORMAT, self._digest, self._for_cpu, ort.get_build_info(), ort.__version__, cpu_identity())
        self._entry = cache.entry(digest([repr(key).encode()]), self._write)
        return self._entry.folder / _GRAPH

    def discard(self) -> None:
        if self._entry is not None:
            self._entry.discard()
        self._entry = None

    def path(self) -> Path:
        """With no cache entry, this makes a temporary copy, which lasts until `close`."""
        with self._lock:
            if self._entry is not None and (self._entry.folder / _GRAPH).exists():
                return self._entry.folder / _GRAPH
            if self._temporary is None:
                temporary = tempfile.TemporaryDirectory(prefix="modelpool-")
                self._write(Path(temporary.name))
                self._temporary = temporary
            return Path(self._temporary.name, _GRAPH)

    def close(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()
        self._entry = self._temporary = None

    def _write(self, folder: Path) -> None:
        try:
            with staged(self._source, folder) as source:
                checked = with_checks(source)
                if checked and source is not self._source:  # a private copy, which must stay beside its weights
                    source.write_bytes(checked)
                elif checked:
                    source = checked
                save_optimised(source, folder / _GRAPH, self._for_cpu)
        finally:
            # If the file changed meanwhile, the cache would keep another model under this one's key.
            if self._digest_now() != self._digest:
                raise ConflictError("the model's file has changed since it was read; load it again")

    def _digest_now(self) -> str:
        source = self._source
        return digest([source, *external_files(source)] if isinstance(source, Path) else [source])
