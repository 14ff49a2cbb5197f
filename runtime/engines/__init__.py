"""The table of engines. An engine's module is imported only when a model needs it."""

import importlib
import os
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from modelpool.runtime.core.errors import NEEDS_TRUST, LoadError, missing_extra, quote, unknown
from modelpool.runtime.engines.contract import EngineModule, LoadOptions
from modelpool.runtime.engines.genai.protocol import files_beside, graph_for
from modelpool.runtime.engines.mlflow import FILE as MLMODEL
from modelpool.runtime.engines.onnx.graph import external_files
from modelpool.runtime.engines.tabular.files import OWN_SUFFIXES, PICKLES, is_table_model

# Runtimes read these once, as they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", MLFLOW_DISABLE_TELEMETRY="true")

_WEIGHTS_SUFFIXES = {".json": ".pdiparams", ".pdmodel": ".pdiparams", ".xml": ".bin"}
_COMMON_SUFFIXES = (".json", ".xml")
_EXPORTED = ".safetensors"
_KERAS = 'keras.saving.load_model(PATH).export("model.onnx", format="onnx")'
_TORCH = 'torch.onnx.export(model, (example,), "model.onnx", dynamic_shapes=({0: "rows"},))'
CONVERSIONS = {".h5": _KERAS, ".keras": _KERAS, ".pt": _TORCH, ".pth": _TORCH}
CONVERSIONS[".pb"] = "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
_FIRST_SHARD = re.compile(r"model-00001-of-(\d{5})\.safetensors")


@dataclass(frozen=True)
class Engine:
    name: str
    """Also the name of the extra that installs it, and of the package that it needs, unless `package` says."""
    module: str
    suffixes: tuple[str, ...]
    needs_workers: bool = True
    """Whether its runtime holds the GIL or can crash."""
    suffixes_that_run_code: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("float32",)
    devices: tuple[str, ...] = ("cpu",)
    takes_providers: bool = False
    package: str | None = None
    requires: tuple[str, ...] = ()
    """What it needs in a version's own environment. An engine with nothing here always runs in the server's."""
    preload: tuple[str, ...] = ()
    """The modules that its workers share. They must be safe to import before a fork."""

    @property
    def usual_suffix(self) -> str:
        return next(iter(self.suffixes), "")

    def is_installed(self) -> bool:
        return find_spec(self.package or self.name) is not None

    def runs_code(self, source: Path | bytes) -> bool:
        return (_format_of(source) if isinstance(source, Path) else self.usual_suffix) in self.suffixes_that_run_code

    def check(self, source: Path | bytes, options: LoadOptions) -> None:
        if self.runs_code(source) and not options.trust:
            as_skops = "; or save it as skops.io.dump(model, 'model.skops'), which is not a pickle"
            instead = as_skops if self.suffixes_that_run_code == PICKLES else ""
            raise LoadError(f"loading it can run any code, so it {NEEDS_TRUST}{instead}")
        if not self.is_installed() and options.environment is None:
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
        Engine("genai", "genai.engine", (), package="openvino_genai"),
        Engine("torch", "torch.engine", (".pt2",), suffixes_that_run_code=(".pt2",), devices=("cpu", "cuda")),
        Engine(
            "sklearn",
            "tabular.sklearn_engine",
            (".skops", *PICKLES),
            suffixes_that_run_code=PICKLES,
            requires=("scikit-learn", "pandas"),
            preload=("joblib", "pandas", "sklearn.ensemble", f"{__name__}.tabular.sklearn_engine"),
        ),
        Engine(
            "xgboost", "tabular.xgboost_engine", (".ubj", ".json", ".xgb"), requires=("xgboost",), preload=("xgboost",)
        ),
        Engine(
            "lightgbm",
            "tabular.lightgbm_engine",
            (".txt", ".lgb"),
            needs_workers=False,
            requires=("lightgbm",),
            preload=("lightgbm",),
        ),
        Engine("catboost", "tabular.catboost_engine", (".cbm",), requires=("catboost",), preload=("catboost",)),
        Engine(
            "mlflow",
            "pyfunc",
            (MLMODEL,),
            suffixes_that_run_code=(MLMODEL,),
            requires=("mlflow", "pandas"),
            preload=("pandas", "mlflow.pyfunc"),
        ),
    ]
}
PYTHON = Engine("python", "python.engine", (".py",))
"""A version's manifest says which file is its handler, so this one is not chosen by a suffix."""


def _format_of(path: Path) -> str:
    return MLMODEL if path.name == MLMODEL else path.suffix.lower()


def engines_for(path: Path) -> list[Engine]:
    """The default comes first."""
    if graph_for(path):
        return [ENGINES["genai"]]
    suffix = ".onnx" if path.suffix.lower() == _EXPORTED else _format_of(path)
    if suffix == ".json":
        return [ENGINES["xgboost" if _is_xgboost_json(path) else "paddle"]]
    return [engine for engine in ENGINES.values() if suffix in engine.suffixes]


def is_graph(path: Path) -> bool:
    """Whether it is a model in any format but the tabular libraries', whose suffixes stray files have too."""
    if (suffix := path.suffix.lower()) in _COMMON_SUFFIXES:
        return _weights_of(path).exists()
    return suffix not in ("", _EXPORTED, ".txt", *OWN_SUFFIXES) and bool(engines_for(path))


def _is_xgboost_json(path: Path) -> bool:
    return not is_graph(path) and is_table_model(path)


def _weights_of(path: Path) -> Path:
    suffix = _WEIGHTS_SUFFIXES[path.suffix.lower()]
    return capitals if (capitals := path.with_suffix(suffix.upper())).exists() else path.with_suffix(suffix)


def companions(path: Path) -> list[Path]:
    """The other files that a model file needs, whether or not they exist."""
    if graph_for(path) == path.name:
        return files_beside(path)
    if path.suffix.lower() in _WEIGHTS_SUFFIXES:
        return [] if _is_xgboost_json(path) else [_weights_of(path)]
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
    if name is None and (line := CONVERSIONS.get(source.suffix.lower())):
        raise LoadError(f"this format is not served; convert it with: {line}")
    suffixes = dict.fromkeys(suffix for one in ENGINES.values() for suffix in one.suffixes if name in (None, one.name))
    raise LoadError(
        f"not a model file{f' for {name}' if name else ''}: expected a name that ends in {', '.join(suffixes)}; "
        "if it is in such a format, rename it"
    )
