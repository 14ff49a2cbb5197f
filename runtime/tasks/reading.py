"""Finds a model's task from its files and its settings."""

from collections.abc import Callable
from pathlib import Path

from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote, unknown
from modelpool.runtime.core.settings import TaskSettings
from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.sources.pretrained import CONFIG
from modelpool.runtime.tasks.config import TaskConfig
from modelpool.runtime.tasks.registry import TASKS, definition_of
from modelpool.runtime.tasks.task import Task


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
        if not (config.model.keys() & {"architectures", "model_type"} or settings.asks_for_a_task()):
            return None  # some other program's config.json
        return _build(config, forward, run)
    except ModelpoolError as error:
        refusal = str(error)
    except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
        refusal = f"the files beside it are not as transformers writes them: {error!r}"
    if settings.asks_for_a_task():
        raise LoadError(f"its settings describe a task, but {refusal}")
    return refusal


def _task_name(config: TaskConfig, forward: MethodSpec) -> str:
    if config.settings.task:
        return str(config.decide("task"))
    for name in TASKS:
        if file := definition_of(name).recognise(config, forward):
            return str(config.decide("task", (name, file)))
    raise LoadError(f"the architecture {quote(config.architecture)} in {CONFIG} has no task that is supported")


def _build(config: TaskConfig, forward: MethodSpec, run: Callable[[Values], Values]) -> Task:
    """Runs the task's example, whose answer gives the outputs' types and shapes."""
    definition = definition_of(name := _task_name(config, forward))
    config.check_sentence_config()
    front, back = definition.preprocessor(config, forward), definition.postprocessor(config, forward)
    prepared = front(front.example(), {"truncate": True})
    answer = back(run({spec.name: prepared[spec.name] for spec in forward.required_inputs})[back.output], {})
    if any(len(value) != 1 or value.ndim > 2 for value in answer.values()):
        raise LoadError(f"the graph's output {quote(back.output)} doesn't have the shape that {name} needs")
    outputs = tuple(
        TensorSpec(
            key,
            "string" if value.dtype.hasobject else value.dtype.name,
            (-1, *value.shape[1:]),
            classes=back.labels if key == "scores" else None,
        )
        for key, value in answer.items()
    )
    return Task(
        name, MethodSpec(definition.method, front.inputs, outputs), front, forward, back.output, back, config.decided
    )
