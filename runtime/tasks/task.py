"""A task is a preprocessor, the model's `forward` and a postprocessor. A `TaskDefinition` says how to make one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from modelpool.runtime.core.specs import MethodSpec, TensorSpec, Values
from modelpool.runtime.tasks.config import TaskConfig

Options: TypeAlias = Mapping[str, Any]
"""What one request asks for beside its inputs, such as `truncate`."""


class Prepared(NamedTuple):
    """One row of a request, ready for the model."""

    runs: Sequence[Values]
    """The model's inputs for each run that the row takes, such as one for each window of a long text."""
    context: Any = None
    """What the postprocessor must know of the row."""
    notes: Mapping[str, Any] = {}
    """For the reply to mention."""


class Preprocessor(ABC):
    """Turns one row of a task's inputs into the model's inputs. Any thread may call it."""

    inputs: tuple[TensorSpec, ...]
    """The inputs of the task's method."""
    stage = "preprocess"
    """Its name in traces and timings."""
    notes: tuple[str, ...] = ()
    """The names of the notes that it gives."""
    padding: Mapping[str, int] | None = None
    """The value that pads each of the model's inputs, if they may be padded."""

    @abstractmethod
    def __call__(self, row: Values, options: Options) -> Prepared: ...

    @abstractmethod
    def example(self) -> Values:
        """One row, which is run at load time to find the outputs' types and shapes."""

    def weight(self, row: Values) -> int:
        """About how much work the row is, in characters of text. The default keeps it off the event loop."""
        return 2**14


class Postprocessor(ABC):
    """Turns the results of a row's runs into one row of the task's outputs. Any thread may call it."""

    outputs: tuple[str, ...]
    """The outputs of `forward` that it reads."""
    stage = "postprocess"
    """Its name in traces and timings."""
    labels: tuple[str, ...] | None = None
    """The classes of its output `scores`, if every request has the same."""
    needs_context = True
    """If not, any one run of the graph can be judged in the task's terms."""

    @abstractmethod
    def __call__(self, results: Sequence[Values], context: Any, options: Options) -> Values: ...


class GrowingAnswer(ABC):
    """A row's context, if its run streams. It takes the results as they come, so the postprocessor may get none."""

    is_whole = False
    """Whether the run may stop."""

    @abstractmethod
    def add(self, result: Values) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """No more results will come."""

    @abstractmethod
    def news(self) -> Values | None:
        """One row of the task's outputs, with what is new since the last call."""


@dataclass(frozen=True)
class TaskDefinition:
    """Its functions raise LoadError to refuse a model. The MethodSpec is that of the graph's `forward`."""

    method: str
    recognise: Callable[[TaskConfig], str | None]
    """The name of the file which shows that a model has this task, or None."""
    preprocessor: Callable[[TaskConfig, MethodSpec], Preprocessor]
    postprocessor: Callable[[TaskConfig, MethodSpec], Postprocessor]
    check: Callable[[TaskConfig], object] = id
    """Refuses what it can with no graph, so before the weights are downloaded."""


@dataclass(frozen=True)
class Task:
    """One model's task, ready to run."""

    name: str
    method: MethodSpec
    front: Preprocessor
    forward: MethodSpec
    back: Postprocessor
    decided: Mapping[str, dict[str, Any]]
    """Each setting's value, and the file that it came from."""
    labels: tuple[str, ...]
    """The model's own classes."""

    def run_row(self, run: Callable[[Values], Values], row: Values, options: Options) -> Values:
        prepared = self.front(row, options)
        return self.back([*map(run, prepared.runs)], prepared.context, options)


def image_processor(config: TaskConfig, forward: MethodSpec) -> Preprocessor:
    """The preprocessor of the image tasks. Pillow is imported here, so that a text model never pays for it."""
    from modelpool.runtime.tasks.images import ImageProcessor

    return ImageProcessor(config, forward)
