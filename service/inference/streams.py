"""Takes a request's results as they come: sends each to the caller, or gathers them for one reply."""

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

from modelpool.runtime.core.errors import TooLargeError
from modelpool.runtime.core.job import Stream
from modelpool.runtime.core.specs import Values
from modelpool.runtime.core.values import size_of

_BYTES_OF_A_RESULT = 256  # beside its values


class Outlet(Protocol):
    """A transport's way to a caller who reads events."""

    def write_event(self, event: bytes) -> None: ...

    def when_ready(self, resume: Callable[[], None]) -> None:
        """Calls back once the caller has read enough of what was written, which may be at once."""


class Results(Stream):
    """`take` gets each result, the seconds since the last or else since `started`, and whether it is the first."""

    def __init__(self, started: float, take: Callable[[Values, float, bool], None], outlet: Outlet | None) -> None:
        self._last, self._take, self._outlet = started, take, outlet
        self.gathered: list[Values] = []
        self.size = 0

    def put(self, result: Values) -> None:
        before, self._last, is_first, self.has_begun = self._last, perf_counter(), not self.has_begun, True
        self._take(result, self._last - before, is_first)

    def when_ready(self, resume: Callable[[], None]) -> None:
        (self._outlet.when_ready if self._outlet else super().when_ready)(resume)

    def gather(self, result: Values, most_bytes: int) -> None:
        self.gathered.append(result)
        self.size += size_of(result) + _BYTES_OF_A_RESULT
        if self.size > most_bytes:
            raise TooLargeError(f"the results are over {most_bytes} bytes (--max-body); send Accept: text/event-stream")
