"""What the server and a handler's worker tell each other."""

from dataclasses import dataclass

from modelpool.runtime.core.specs import TensorSpec, Values

METHOD = "predict"
# Names of values that no parameter can have.
FOR_THE_MODEL, CARRIED, ANSWER = "for the model", "carried to after", "the answer"


@dataclass(frozen=True)
class Outline:
    functions: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    examples: Values
    """For the inputs whose annotations suggest one."""
    models_method: str | None
    """The method that runs if there is no `before` to choose one."""
    after_reads: frozenset[str] | None
    """None if it takes every value."""


class HandlerFailedError(Exception):
    """The user's code failed. Its text is for the log, and not for callers."""

    def __init__(
        self, traceback: str, summary: str = "", is_for_any_input: bool = False, is_a_lookup: bool = False
    ) -> None:
        """A failed look-up may be the fault of a made-up value."""
        super().__init__(traceback, summary, is_for_any_input, is_a_lookup)
        self.is_a_lookup = is_a_lookup
        self.traceback, self.summary, self.is_for_any_input = traceback, summary or traceback, is_for_any_input

    def __str__(self) -> str:
        return self.traceback
