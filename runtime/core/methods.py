"""What a loaded model says of itself, and which of its methods a request is for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelpool.runtime.core.errors import NotFoundError, unknown
from modelpool.runtime.core.specs import MethodSpec, Values


@dataclass(frozen=True)
class ModelInfo:
    """It holds no weights, so it outlives the model, and the next version can be compared with it."""

    engine: str
    methods: Mapping[str, MethodSpec]
    default: MethodSpec
    """The handler's or the pipeline's method, or else the task's, or else `bare`."""
    bare: MethodSpec
    """The engine's own default, with no task or handler around it."""
    properties: Mapping[str, str] = field(default_factory=dict)
    warning: str | None = None
    examples: Mapping[str, Values] = field(default_factory=dict)
    """Inputs that have run, by method."""
    only_nan: frozenset[str] = frozenset()
    """The outputs of `bare` that held nothing but NaN for its example."""
    task: str | None = None
    task_method: MethodSpec | None = None
    """What answers the task's own routes: the task's method, or a handler that has its inputs and outputs."""
    decided: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """Each of the task's settings, with the file that it came from."""
    labels: tuple[str, ...] = ()
    """The classes that its config names."""
    task_refusal: str | None = None
    """Why the task that its files describe can't be run."""
    handler: tuple[str, ...] = ()
    """The functions of its handler."""
    members: Sequence[tuple[str, str | None]] = ()
    """The other models that a pipeline uses, each with the version that it asks for."""

    def method(self, name: str | None = None, input_names: Callable[[], Collection[str]] = tuple) -> MethodSpec:
        """The one rule for which method runs. `input_names` is called only if the answer depends on them.

        A named method runs. Otherwise the default does, except that a task leaves its graph's own inputs to the graph.
        """
        if name is not None:
            if name not in self.methods:
                raise NotFoundError(self.with_task_refusal(unknown("method", name, self.methods)))
            return self.methods[name]
        bare, is_a_tasks = self.bare, self.default is self.task_method and not self.handler
        if is_a_tasks and bare.required_names <= set(input_names()) <= bare.inputs_by_name.keys():
            return bare
        return self.default

    def with_task_refusal(self, message: str) -> str:
        """For a caller who may have expected a task."""
        return f"{message}. The model has no task, since {self.task_refusal}" if self.task_refusal else message
