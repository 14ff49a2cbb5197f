"""One loaded, immutable model."""

import logging
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from modelpool.runtime.core.errors import ClosedError, InvalidInputError, LoadError, TooLargeError
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.specs import DEFAULT_METHOD, MethodSpec, Values
from modelpool.runtime.core.tracing import Operator
from modelpool.runtime.engines.contract import LoadOptions, Model
from modelpool.runtime.library.predictor import Predictor
from modelpool.runtime.library.rows_first import RowsFirstModel
from modelpool.runtime.library.samples import find_sample
from modelpool.runtime.system.allocator import trim_allocator
from modelpool.runtime.system.memory import measure_release
from modelpool.runtime.workers.remote import RemoteModel

if TYPE_CHECKING:
    from modelpool.runtime.core.settings import TaskSettings
    from modelpool.runtime.tasks.task import Task

logger = logging.getLogger(__name__)


def find_crossing(program: "Program", method: str, fewer: Values, more: Values) -> str | None:
    """Why batching is unsafe, going by the graph. One that can't be followed leaves that to the probe."""
    try:
        return program._open_model().crossing(method, fewer, more)
    except (InvalidInputError, TooLargeError) as error:
        logger.debug("the graph can't be followed: %s", error)
        return None


class Program:
    """A model's weights and methods. Any thread may call it. It owns its Predictors, and closes them when it closes."""

    _path: Path | None = None
    """The file that the engine read, which for safetensors is their export."""
    _exported: object = None
    """Keeps that export from being evicted."""

    def __init__(self, model: Model, engine: str, options: LoadOptions, phases: Phases, weight_bytes: int) -> None:
        self.engine = engine
        self.verification = options.verification
        self.threads = options.threads
        self.precision = options.precision
        self.isolated = isinstance(model, RemoteModel)
        self.phases_ms = phases.milliseconds
        self.weight_bytes = weight_bytes
        self._info = ModelInfo(engine, model.methods, default := default_method(model), default, model.properties)
        self.shares_weights = model.shares_weights
        self.bounded_cost, self.may_wait = model.bounded_cost, model.may_wait
        self.has_one_worker = model.has_one_worker
        self._batching, self._example, self._handler = model.batching, model.example, model.handler
        self._model: Model | None = model
        self._predictors: weakref.WeakSet[Predictor] = weakref.WeakSet()
        self._lock = threading.Lock()

    @property
    def methods(self) -> Mapping[str, MethodSpec]:
        return self._info.methods

    @property
    def properties(self) -> Mapping[str, str]:
        return self._info.properties

    @property
    def method_names(self) -> list[str]:
        return list(self.methods)

    def method(self, name: str | None = None) -> MethodSpec:
        """Describe a method without preparing or running it. The default is the task's, `forward`, or the first."""
        self._open_model()
        return self._info.method(name)

    def prepare(self, name: str | None = None) -> None:
        """Prepare a method now, rather than on its first run."""
        with self._lock:
            self._open_model().prepare(self.method(name).name)

    def predictor(self) -> Predictor:
        with self._lock:
            predictor = Predictor(self, self._open_model().runner())
            self._predictors.add(predictor)
            return predictor

    def _wide_predictor(self, threads: int) -> Predictor | None:
        with self._lock:
            if (runner := self._open_model().wide_runner(threads)) is None:
                return None
            self._predictors.add(predictor := Predictor(self, runner))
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

    def _find_task(self, settings: "TaskSettings", info: ModelInfo) -> tuple["Task | None", ModelInfo]:
        """Also gives `info`, with the reason if the task that the files describe can't be run."""
        from modelpool.runtime.sources.pretrained import CONFIG, folder_of
        from modelpool.runtime.tasks.reading import find_task
        from modelpool.runtime.tasks.task import Task

        with self.predictor() as predictor:
            found = find_task(self._path and folder_of(self._path), settings, self._info.bare, predictor.run)
        if self._info.bare.is_for_its_task and not isinstance(found, Task):
            raise LoadError(found or f"{CONFIG} must be beside it, as transformers writes it")
        return (None, replace(info, task_refusal=found)) if isinstance(found, str) else (found, info)

    def _add_task(self, settings: "TaskSettings") -> None:
        """Makes the task's method its own, for a caller that has no server to run the steps."""
        from modelpool.runtime.tasks.local import TaskModel, info_with_task

        task, self._info = self._find_task(settings, self._info)
        if task is not None:
            self._model, self._info = TaskModel(self._open_model(), task), info_with_task(self._info, task)

    def _declare_state(self, state: Mapping[str, str]) -> None:
        """For a server, whose sessions supply these inputs of the default method."""
        self._model = model = RowsFirstModel(self._open_model(), self._info.bare, state)
        self._info = replace(self._info, methods=model.methods, default=(own := default_method(model)), bare=own)

    def _open_model(self) -> Model:
        if self._model is None:
            raise ClosedError("this Program is closed")
        return self._model


def default_method(model: Model) -> MethodSpec:
    return model.methods.get(DEFAULT_METHOD) or next(iter(model.methods.values()))
