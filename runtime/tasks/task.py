"""A task is a preprocessor, the model's `forward` and a postprocessor. A `TaskDefinition` says how to make one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from modelpool.runtime.core.specs import Array, MethodSpec, TensorSpec, Values
from modelpool.runtime.tasks.config import TaskConfig

Options: TypeAlias = Mapping[str, Any]
"""What one request asks for beside its inputs, such as `truncate`."""


class Preprocessor(ABC):
    """Turns one row of a task's inputs into the model's inputs. Any thread may call it."""

    inputs: tuple[TensorSpec, ...]
    """The inputs of the task's method."""
    stage = "preprocess"
    """Its name in traces and timings."""
    notes: tuple[str, ...] = ()
    """The names of values that it gives beside the model's inputs, for the reply to mention."""
    padding: Mapping[str, int] | None = None
    """The value that pads each of the model's inputs, if they may be padded."""

    @abstractmethod
    def __call__(self, row: Values, options: Options) -> Values: ...

    @abstractmethod
    def example(self) -> Values:
        """One row, which is run at load time to find the outputs' types and shapes."""

    def weight(self, row: Values) -> int:
        """About how much work the row is, in characters of text. The default keeps it off the event loop."""
        return 2**14


class Postprocessor(ABC):
    """Turns the model's output for one row into one row of the task's outputs. Any thread may call it."""

    output: str
    """The one output of `forward` that it reads."""
    stage = "postprocess"
    """Its name in traces and timings."""
    labels: tuple[str, ...] | None = None
    """The classes of its output `scores`."""

    @abstractmethod
    def __call__(self, output: Array, options: Options) -> Values: ...


@dataclass(frozen=True)
class TaskDefinition:
    """Each function gets the model's config and its method `forward`, and raises LoadError to refuse the model."""

    method: str
    recognise: Callable[[TaskConfig, MethodSpec], str | None]
    """The name of the file which shows that a model has this task, or None."""
    preprocessor: Callable[[TaskConfig, MethodSpec], Preprocessor]
    postprocessor: Callable[[TaskConfig, MethodSpec], Postprocessor]


@dataclass(frozen=True)
class Task:
    """One model's task, ready to run."""

    name: str
    method: MethodSpec
    front: Preprocessor
    forward: MethodSpec
    output: str
    """The one output of `forward` that it reads."""
    back: Postprocessor
    decided: Mapping[str, dict[str, Any]]
    """Each setting's value, and the file that it came from."""

    def finish(self, values: Values, options: Options) -> Values:
        return self.back(values[self.output], options)

    def model_inputs(self, row: Values, options: Options) -> Values:
        prepared = self.front(row, options)
        return {spec.name: prepared[spec.name] for spec in self.forward.required_inputs}

    def run_row(self, run: Callable[[Values], Values], row: Values, options: Options) -> Values:
        return self.finish(run(self.model_inputs(row, options)), options)


def image_processor(config: TaskConfig, forward: MethodSpec) -> Preprocessor:
    """The preprocessor of the image tasks. Pillow is imported here, so that a text model never pays for it."""
    from modelpool.runtime.tasks.images import ImageProcessor

    return ImageProcessor(config, forward)
