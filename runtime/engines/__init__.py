"""The table of engines. An engine's module is imported only when a model needs it."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from modelpool.runtime.engines.contract import EngineModule
from modelpool.runtime.engines.onnx.graph import external_files
from modelpool.runtime.errors import LoadError, unknown

# Runtimes read these once, as they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@dataclass(frozen=True)
class Engine:
    name: str
    module: str
    suffixes: tuple[str, ...]
    companions: Callable[[Path], list[Path]] = lambda _: []
    """The other files that a model file needs, whether or not they exist."""

    def import_module(self) -> EngineModule:
        return cast(EngineModule, importlib.import_module(f"{__name__}.{self.module}"))


ENGINES = {
    engine.name: engine
    for engine in [
        Engine("onnxruntime", "onnx.engine", (".onnx",), external_files),
    ]
}


def engine_for(path: Path) -> Engine | None:
    """The default engine for a file, or None if it is not a model."""
    return next((engine for engine in ENGINES.values() if path.suffix.lower() in engine.suffixes), None)


def choose_engine(source: Path | bytes, name: str | None) -> Engine:
    if name is not None:
        if name not in ENGINES:
            raise LoadError(unknown("engine", name, ENGINES))
        return ENGINES[name]
    if isinstance(source, bytes):
        return ENGINES["onnxruntime"]
    if engine := engine_for(source):
        return engine
    suffixes = dict.fromkeys(suffix for engine in ENGINES.values() for suffix in engine.suffixes)
    raise LoadError(f"not a model file: expected a name that ends in {', '.join(suffixes)}")
