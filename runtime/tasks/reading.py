"""Finds a model's task from its files and its settings."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote, unknown
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG, DESCRIBING_KEYS, needs_whole_export
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.registry import TASKS, definition_of
from modelpool.runtime.tasks.task import Task, TaskDefinition

_MALFORMED = (TypeError, ValueError, KeyError, AttributeError, IndexError)


def find_task(
    folder: Path | None, settings: TaskSettings, forward: MethodSpec, run: Callable[[Values], Values]
) -> Task | str | None:
    """The folder's task, which has run once; or the reason that it can't run; or None if the folder describes none.

    `run` calls the model's method `forward`. If the settings ask for a task, a reason is raised as a LoadError.
    """
    if settings.task is not None and settings.task not in TASKS:
        raise LoadError(f"its settings name an {unknown('task', settings.task, TASKS)}")
    try:
        if folder is None:
            if settings.asks_for_a_task():
                raise LoadError(f"there is no {CONFIG} beside the model")
            return None
        config = TaskConfig(folder, settings)
        if not (config.model.keys() & DESCRIBING_KEYS or config.is_whole or settings.asks_for_a_task()):
            return None  # some other program's config.json
        return _build(config, forward, run)
    except ModelpoolError as error:
        refusal = str(error)
    except _MALFORMED as error:
        refusal = f"the files beside it are not as transformers writes them: {error!r}"
    if settings.asks_for_a_task():
        raise LoadError(f"its settings describe a task, but {refusal}")
    return refusal


def foresee_refusal(folder: Path, settings: TaskSettings) -> str | None:
    """Why these weights would have no task once they are exported, as far as their config files show."""
    try:
        if (config := TaskConfig(folder, settings, needs_whole_export(folder))).model:
            _definition(config)[1].check(config)
    except ModelpoolError as error:
        return str(error)
    except _MALFORMED:  # the export says what is wrong
        pass
    return None


def _definition(config: TaskConfig) -> tuple[str, TaskDefinition]:
    recognised = ((name, file) for name in TASKS if (file := definition_of(name).recognise(config)))
    name = config.decide("task") or config.decide("task", next(recognised, (None, CONFIG)))
    if name is None:
        raise LoadError(f"the architecture {quote(config.architecture)} in {CONFIG} has no task that is supported")
    config.check_sentence_config()
    return name, definition_of(name)


def _build(config: TaskConfig, forward: MethodSpec, run: Callable[[Values], Values]) -> Task:
    """Runs the task's example, whose answer gives the outputs' types and shapes."""
    name, definition = _definition(config)
    front, back = definition.preprocessor(config, forward), definition.postprocessor(config, forward)
    prepared = front(front.example(), {"truncate": True})
    answer = back([*map(run, prepared.runs)], prepared.context, {})
    if any(len(value) != 1 or getattr(value, "ndim", 1) > 2 for value in answer.values()):
        raise LoadError(f"the graph's output {quote(back.outputs[0])} doesn't have the shape that {name} needs")
    method = MethodSpec(
        definition.method,
        front.inputs,
        tuple(_spec(*item, back.labels) for item in answer.items()),
        streams=forward.streams,
    )
    return Task(name, method, front, forward, back, config.decided, config.labels)


def _spec(name: str, value: Any, labels: tuple[str, ...] | None) -> TensorSpec:
    if isinstance(value, list):
        return TensorSpec(name, "string", (-1,), kind="json")
    dtype = "string" if value.dtype.hasobject else value.dtype.name
    if name == "scores":
        return TensorSpec(name, dtype, (-1, len(labels) if labels else -1), classes=labels)
    return TensorSpec(name, dtype, (-1, *value.shape[1:]))
