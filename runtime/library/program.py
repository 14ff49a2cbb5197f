"""One loaded, immutable model."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from modelpool.runtime.core.errors import ClosedError, InvalidInputError, LoadError, TooLargeError
from modelpool.runtime.core.methods import Given, choose_method, no_such_method
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.engines import choose_engine, companions, is_graph
from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.engines.mlflow import read_mlmodel
from modelpool.runtime.library.export import Exported
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.samples import find_sample
from modelpool.runtime.sources.pretrained import folder_of, needs_export
from modelpool.runtime.system.memory import measure_release, trim_allocator
from modelpool.runtime.workers.remote import RemoteModel

if TYPE_CHECKING:
    from modelpool.runtime.core.settings import TaskSettings
    from modelpool.runtime.tasks.task import Task

logger = logging.getLogger(__name__)

_LFS_POINTER = b"version https://git-lfs"


def open_program(source: Path | bytes, engine_name: str | None, options: LoadOptions) -> "Program":
    label = source.name if isinstance(source, Path) else "the model's bytes"
    phases = Phases()
    try:
        with phases("verify"):
            engine = choose_engine(source, engine_name)
            weight_bytes = _check_files(source)
            engine.check(source, options)
            options = _beside(source, options) if isinstance(source, Path) else options
        exported = None
        if isinstance(source, Path) and needs_export(source):
            with phases("export"):
                exported = Exported(source, options.cache)
            source = exported.path
        if engine.needs_workers or options.isolate:
            model: Model = RemoteModel(engine, source, options, phases)
        else:
            with phases("import"):
                module = engine.import_module()
            model = module.load(source, options, phases)
    except LoadError as error:
        raise LoadError(f"{label}: {error}") from error.__cause__
    except OSError as error:
        raise LoadError(f"{Path(error.filename).name if error.filename else label}: {error.strerror}") from error
    with phases("release"):
        trim_allocator()
    try:
        _name_columns(model, options)
    except LoadError as error:
        model.close()
        raise LoadError(f"{label}: {error}") from None
    program = Program(model, engine.name, options, phases, weight_bytes)
    program._path, program._exported = source if isinstance(source, Path) else None, exported
    return program


def _beside(source: Path, options: LoadOptions) -> LoadOptions:
    try:
        described = read_mlmodel(source.parent)
    except LoadError:
        if not is_graph(source):  # a graph needs nothing from it
            raise
        described = None
    is_its_own = described is not None and described.file == source.name
    return replace(options, home=source.absolute().parent, mlflow=described if is_its_own else None)


def _name_columns(model: Model, options: LoadOptions) -> None:
    """The features of a model with one input of [rows, features], from its settings or else its MLflow signature."""
    signed = tuple(options.mlflow.column_types) if options.mlflow else ()
    if options.mlflow:
        model.properties = {**model.properties, "mlflow_flavour": options.mlflow.flavour}
        model.properties |= {"mlflow_signature": "by name"} if signed else {}
    method = _default_of(model)
    names, shapes = options.columns or signed, [spec.shape for spec in method.inputs]
    if names and len(set(names)) == len(names) and shapes in ([(-1, len(names))], [(-1, -1)]):
        model.methods = {
            **model.methods,
            method.name: replace(method, inputs=(replace(method.inputs[0], columns=names),)),
        }
    elif options.columns and options.columns != tuple(method.inputs_by_name):
        raise LoadError(
            f"its {len(names)} columns must differ, and fit one input of [rows, features]; it takes {shapes}"
        )


def find_crossing(program: "Program", method: str, fewer: Values, more: Values) -> str | None:
    """Why batching is unsafe, going by the graph. One that can't be followed leaves that to the probe."""
    try:
        return program._open_model().crossing(method, fewer, more)
    except (InvalidInputError, TooLargeError) as error:
        logger.debug("the graph can't be followed: %s", error)
        return None


def _check_files(source: Path | bytes) -> int:
    """Name the common ways in which a file is not a model. Returns the model's size."""
    if isinstance(source, bytes):
        return _check_content("it", source, len(source))
    size = _check_file("it", source)
    return size + sum(_check_file(path.name, path) for path in companions(source))


def _check_file(subject: str, path: Path) -> int:
    with path.open("rb") as file:
        return _check_content(subject, file.read(len(_LFS_POINTER)), path.stat().st_size)


def _check_content(subject: str, start: bytes, size: int) -> int:
    if not size:
        raise LoadError(f"{subject} is empty; save or copy the model again")
    if start.startswith(_LFS_POINTER):
        raise LoadError(f"{subject} is a Git LFS pointer, not the model: run `git lfs pull`")
    return size


class Program:
    """A model's weights and methods. Any thread may call it. It owns its Predictors, and closes them when it closes."""

    _path: Path | None = None
    """The file that the engine read, which for safetensors is their export."""
    _exported: Exported | None = None
    _refusal: str | None = None
    """Why the task that its files describe can't be run."""

    def __init__(self, model: Model, engine: str, options: LoadOptions, phases: Phases, weight_bytes: int) -> None:
        self.engine = engine
        self.verification = options.verification
        self.threads = options.threads
        self.precision = options.precision
        self.isolated = isinstance(model, RemoteModel)
        self.phases_ms = phases.milliseconds
        self.weight_bytes = weight_bytes
        self.methods: Mapping[str, MethodSpec] = model.methods
        self.properties: Mapping[str, str] = model.properties
        self.shares_weights = model.shares_weights
        self.bounded_cost = model.bounded_cost
        self._batching, self._example, self._warning = model.batching, model.example, model.warning
        self._default = _default_of(model)
        self._model: Model | None = model
        self._predictors: weakref.WeakSet[Predictor] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def method_names(self) -> list[str]:
        return list(self.methods)

    def method(self, name: str | None = None) -> MethodSpec:
        """Describe a method without preparing or running it. The default is `forward`, or else the first."""
        if self._model is None:
            raise ClosedError("this Program is closed")
        if name is None:
            return self._default
        if name not in self.methods:
            raise no_such_method(name, self.methods, self._refusal)
        return self.methods[name]

    def prepare(self, name: str | None = None) -> None:
        """Prepare a method now, rather than on its first run."""
        with self._lock:
            self._open_model().prepare(self.method(name).name)

    def predictor(self) -> Predictor:
        with self._lock:
            predictor = Predictor(self, self._open_model().runner())
            self._predictors.add(predictor)
            return predictor

    def plan(self, method: str | None = None, *, example: Path | None = None) -> list[Operator]:
        """The operators that will run, in order. Costs come from a run on an .npz example or on made-up inputs."""
        spec = self.method(method)
        with self.predictor() as predictor:
            if (sample := find_sample(predictor, spec, example, self._example)) is not None:
                return predictor.trace_validated(spec.name, sample, spec.output_names)[1].plan()
        return self.uncosted_plan(spec.name)

    def uncosted_plan(self, method: str | None = None) -> list[Operator]:
        """The plan as far as it is known without a run."""
        return self._open_model().plan(self.method(method).name)

    def scratch_bytes(self) -> int | None:
        """The scratch memory that the engine holds between runs, if it says."""
        return self._open_model().scratch_bytes()

    def shrink(self) -> int:
        """Free the scratch memory that no run is using. Returns the bytes that the system got back."""
        with self._lock:
            predictors = list(self._predictors)
        return measure_release(lambda: self.release_scratch(predictors)).released_bytes

    def release_scratch(self, predictors: Iterable[Predictor] = ()) -> None:
        """Free what the clones share, and what the given ones hold."""
        for predictor in predictors:
            predictor.release_scratch()
        self._open_model().shrink()

    def _find_task(self, settings: "TaskSettings") -> "Task | None":
        from modelpool.runtime.tasks.reading import find_task

        with self.predictor() as predictor:
            found = find_task(self._path and folder_of(self._path), settings, self.method(), predictor.run)
        self._refusal, task = (found, None) if isinstance(found, str) else (None, found)
        return task

    def close(self) -> None:
        """Wait for runs in progress, then free the weights. Closing twice does nothing."""
        with self._lock:
            model, self._model = self._model, None
            predictors = list(self._predictors)
        for predictor in predictors:
            predictor.close()
        if model is not None:
            model.close()
            del model
            self._exported = None
            trim_allocator()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wrap(self, wrap: Callable[[Model], Model], default: MethodSpec) -> None:
        self._model = wrap(self._open_model())
        self.methods, self._default = self._model.methods, default

    def _choose(self, given: Given) -> MethodSpec:
        return choose_method(self.methods, self.method(), given, self._refusal)

    def _open_model(self) -> Model:
        if self._model is None:
            raise ClosedError("this Program is closed")
        return self._model


def _default_of(model: Model) -> MethodSpec:
    return model.methods.get(DEFAULT_METHOD) or next(iter(model.methods.values()))
