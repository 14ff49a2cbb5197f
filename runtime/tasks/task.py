"""What a task is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from modelpool.runtime.core.specs import MethodSpec, Values

Options: TypeAlias = Mapping[str, Any]
"""What one request asks for beside its inputs, such as `truncate`."""


class Front(Protocol):
    """Turns one row of a task's inputs into the model's. Any thread may call it."""

    stage: str
    notes: tuple[str, ...]
    """The values that it gives for the reply to mention."""
    padding: Mapping[str, int] | None
    """What each of the model's inputs may be padded with."""

    def __call__(self, row: Values, options: Options) -> Values: ...

    def example(self) -> Values: ...

    def weight(self, row: Values) -> int:
        """About how much work the row is, in characters of text."""


class Back(Protocol):
    """Turns the model's output for one row into the task's."""

    stage: str

    def __call__(self, output: Any, options: Options) -> Values: ...


@dataclass(frozen=True)
class Task:
    name: str
    method: MethodSpec
    front: Front
    forward: MethodSpec
    output: str
    """The one output of `forward` that it reads."""
    back: Back
    decided: Mapping[str, dict[str, Any]]
    """Each decision's value, and the file that it came from."""

    def finish(self, values: Values, options: Options) -> Values:
        return self.back(values[self.output], options)

    def model_inputs(self, row: Values, options: Options) -> Values:
        prepared = self.front(row, options)
        return {spec.name: prepared[spec.name] for spec in self.forward.required_inputs}

    def run_row(self, run: Callable[[Values], Values], row: Values, options: Options) -> Values:
        return self.finish(run(self.model_inputs(row, options)), options)
