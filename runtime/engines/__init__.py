"""The table of engines. An engine's module is imported only when a model needs it."""

import importlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from modelpool.runtime.engines.contract import EngineModule, LoadOptions
from modelpool.runtime.engines.onnx.graph import external_files
from modelpool.runtime.errors import LoadError, missing_extra, quote, unknown

# Runtimes read these once, as they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

_WEIGHTS_SUFFIXES = {".json": ".pdiparams", ".pdmodel": ".pdiparams", ".xml": ".bin"}
_COMMON_SUFFIXES = (".json", ".xml")
_EXPORTED = ".safetensors"
_FIRST_SHARD = re.compile(r"model-00001-of-(\d{5})\.safetensors")


@dataclass(frozen=True)
class Engine:
    name: str
    """Also the name of the package that it imports, and of the extra that installs it."""
    module: str
    suffixes: tuple[str, ...]
    needs_workers: bool = True
    """Whether its runtime holds the GIL or can crash."""
    runs_code: bool = False
    precisions: tuple[str, ...] = ("float32",)
    devices: tuple[str, ...] = ("cpu",)
    takes_providers: bool = False

    def is_installed(self) -> bool:
        return find_spec(self.name) is not None

    def check(self, options: LoadOptions) -> None:
        if self.runs_code and not options.trust:
            raise LoadError("loading it can run any code, so it needs your consent (`trust`)")
        if not self.is_installed():
            raise LoadError(f"it {missing_extra(self.name)}")
        for kind, asked, able in (
            ("precision", options.precision, self.precisions),
            ("device", options.device, self.devices),
        ):
            if asked not in able:
                raise LoadError(f"{self.name} has no {kind} {quote(asked)}; expected one of {quote(able)}")
        if options.providers and not self.takes_providers:
            raise LoadError(f"providers are ONNX Runtime's, and this model runs on {self.name}")

    def import_module(self) -> EngineModule:
        return cast(EngineModule, importlib.import_module(f"{__name__}.{self.module}"))


ENGINES = {
    engine.name: engine
    for engine in [
        Engine(
            "onnxruntime",
            "onnx.engine",
            (".onnx",),
            needs_workers=False,
            precisions=("float32", "int8"),
            takes_providers=True,
        ),
        Engine("executorch", "executorch.engine", (".pte",)),
        Engine("paddle", "paddle.engine", (".json", ".pdmodel")),
        Engine("onert", "onert.engine", (".circle", ".tflite")),
        Engine("openvino", "openvino.engine", (".xml", ".onnx"), precisions=("float32", "bfloat16")),
        Engine("torch", "torch.engine", (".pt2",), runs_code=True, devices=("cpu", "cuda")),
    ]
}


def engines_for(path: Path) -> list[Engine]:
    """The default comes first."""
    suffix = ".onnx" if path.suffix.lower() == _EXPORTED else path.suffix.lower()
    return [engine for engine in ENGINES.values() if suffix in engine.suffixes]


def is_model(path: Path) -> bool:
    if path.suffix.lower() in _COMMON_SUFFIXES:
        return companions(path)[0].exists()
    return bool(engines_for(path)) and path.suffix.lower() != _EXPORTED


def companions(path: Path) -> list[Path]:
    """The other files that a model file needs, whether or not they exist."""
    if suffix := _WEIGHTS_SUFFIXES.get(path.suffix.lower()):
        capitals = path.with_suffix(suffix.upper())
        return [capitals if capitals.exists() else path.with_suffix(suffix)]
    if shards := _FIRST_SHARD.fullmatch(path.name):
        return [path.with_name(path.name.replace("00001", f"{shard:05}", 1)) for shard in range(2, int(shards[1]) + 1)]
    return external_files(path) if path.suffix.lower() == ".onnx" else []


def choose_engine(source: Path | bytes, name: str | None) -> Engine:
    if name is not None and name not in ENGINES:
        raise LoadError(unknown("engine", name, ENGINES))
    if isinstance(source, bytes):
        return ENGINES[name or "onnxruntime"]
    if engine := next((engine for engine in engines_for(source) if name in (None, engine.name)), None):
        return engine
    suffixes = dict.fromkeys(suffix for one in ENGINES.values() for suffix in one.suffixes if name in (None, one.name))
    raise LoadError(
        f"not a model file{f' for {name}' if name else ''}: expected a name that ends in {', '.join(suffixes)}"
    )
