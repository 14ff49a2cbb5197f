"""Opens a version's files on their engine, and gives the Program."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.engines import PYTHON, choose_engine, is_graph
from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.engines.mlflow import MlflowModel, read_mlmodel
from modelpool.runtime.library.export import Exported
from modelpool.runtime.library.program import Program, default_method
from modelpool.runtime.sources.handler_code import names_mentioned_by
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.pretrained import needs_export
from modelpool.runtime.system.allocator import trim_allocator
from modelpool.runtime.workers.remote import RemoteModel

if TYPE_CHECKING:
    from modelpool.runtime.core.settings import ModelSettings

_LFS_POINTER = b"version https://git-lfs"
# Handlers that import one of these share its memory.
_SHARED_BY_HANDLERS = (("pandas", "pandas"), ("pydantic", "pydantic.main"), ("sklearn", "sklearn.ensemble"))


def open_program(stored: Manifest | bytes, settings: "ModelSettings", base: LoadOptions) -> Program:
    """A setting that `LoadOptions` has too reaches the engine, but for `threads`, which the caller decides."""
    options = replace(base, **settings.model_dump(include=vars(base).keys() - {"threads"}))
    source, phases, exported = stored if isinstance(stored, bytes) else stored.main, Phases(), None
    label = source.name if isinstance(source, Path) else "the model's bytes"
    try:
        with phases("verify"):
            engine = choose_engine(source, settings.engine)
            weight_bytes = _checked_size(stored)
            options = options if engine.requires else replace(options, environment=None)
            engine.check(source, options)
            if isinstance(stored, Manifest):
                options = replace(options, files=stored.modules, mlflow=_mlflow_model_of(stored.main))
        if isinstance(stored, Manifest) and needs_export(source):
            with phases("export"):
                source = (exported := Exported(stored, options.cache)).path
        if engine.needs_workers or options.isolate or options.environment:
            model: Model = RemoteModel(engine, source, options, phases)
        else:
            with phases("import"):
                module = engine.import_module()
            model = module.load(source, options, phases)
        _name_columns(model, options)
    except LoadError as error:
        raise type(error)(f"{label}: {error}") from error.__cause__
    except OSError as error:
        raise LoadError(f"{Path(error.filename).name if error.filename else label}: {error.strerror}") from error
    with phases("release"):
        trim_allocator()
    program = Program(model, engine.name, options, phases, weight_bytes)
    program._path, program._exported = source if isinstance(source, Path) else None, exported
    return program


def open_handler(manifest: Manifest, wrapped: ModelInfo | None, base: LoadOptions) -> Program:
    """A user's `handler.py`, with the methods of the model that it wraps, the default first."""
    assert manifest.handler is not None
    methods = tuple(sorted(wrapped.methods.values(), key=lambda one: one is not wrapped.default)) if wrapped else ()
    options, phases = replace(base, files=manifest.handler_files, wraps=methods), Phases()
    imported = names_mentioned_by(manifest.handler)
    engine = replace(PYTHON, preload=tuple(module for name, module in _SHARED_BY_HANDLERS if name in imported))
    try:
        model = RemoteModel(engine, manifest.handler, options, phases)
    except OSError as error:
        raise LoadError(f"{Path(error.filename or manifest.handler).name}: {error.strerror}") from error
    return Program(model, PYTHON.name, options, phases, manifest.size)


def _mlflow_model_of(path: Path) -> MlflowModel | None:
    try:
        described = read_mlmodel(path.parent)
    except LoadError:
        if not is_graph(path):  # a graph needs nothing from it
            raise
        return None
    return described if described and described.file == path.name else None


def _name_columns(model: Model, options: LoadOptions) -> None:
    """The features of a model with one input of [rows, features], from its settings or else its MLflow signature."""
    signed = tuple(options.mlflow.column_types) if options.mlflow else ()
    if options.mlflow:
        model.properties = {**model.properties, "mlflow_flavour": options.mlflow.flavour}
        model.properties |= {"mlflow_signature": "by name"} if signed else {}
    method = default_method(model)
    names, shapes = options.columns or signed, [spec.shape for spec in method.inputs]
    if names and len(set(names)) == len(names) and shapes in ([(-1, len(names))], [(-1, -1)]):
        named = replace(method, inputs=(replace(method.inputs[0], columns=names),))
        model.methods = {**model.methods, method.name: named}
    elif options.columns and options.columns != tuple(method.inputs_by_name):
        model.close()
        raise LoadError(
            f"its {len(names)} columns must differ, and fit one input of [rows, features]; it takes {shapes}"
        )


def _checked_size(stored: Manifest | bytes) -> int:
    """Names the common ways in which a file is not a model."""
    if isinstance(stored, bytes):
        _check_start("it", stored)
        return len(stored)
    for path in (stored.main, *stored.companions):
        with path.open("rb") as file:
            _check_start("it" if path == stored.main else path.name, file.read(len(_LFS_POINTER)))
    return stored.size


def _check_start(subject: str, start: bytes) -> None:
    if not start:
        raise LoadError(f"{subject} is empty; save or copy the model again")
    if start.startswith(_LFS_POINTER):
        raise LoadError(f"{subject} is a Git LFS pointer, not the model: run `git lfs pull`")
