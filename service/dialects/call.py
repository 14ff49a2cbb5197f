"""What every dialect turns a request into."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec, Values
from modelpool.service.dialects.merging import Mergeable, join
from modelpool.service.formats.json_reader import MAX_VALUES, ParsedJson
from modelpool.service.formats.json_writer import dumps

Headers: TypeAlias = list[tuple[bytes, bytes]]
Reply: TypeAlias = tuple[Headers, bytes]
JSON_TYPE = (b"content-type", b"application/json")
EVENTS_TYPE = (b"content-type", b"text/event-stream; charset=utf-8")
MAX_REPLY_BYTES = 2**31
_MUCH_TEXT, _MANY_RAW_BYTES = 256 * 1024, 2**20
_JSON_BYTES_A_VALUE = 16  # its text, and the slack in the writer's buffer


class Target(NamedTuple):
    """What a route's path says."""

    model: str | None = None
    version: str | None = None


class Call(ABC):
    """One inference request. Options are read first; tensors wait until the model, and so their types, is known.

    Making it is cheap. A large request's methods are called off the event loop, one at a time.
    """

    model: str | None = None
    version: str | None = None
    method: str | None = None
    outputs: list[str] | None = None
    timeout: float | None = None
    trace: bool | None = None
    keep: list[str] | None = None
    extra_columns: str | None = None
    decimal: str | None = None
    session: str | None = None
    opens_session = closes_session = False
    """Before the request runs, and after."""
    wants_events = False
    """Whether each result is sent as it comes."""
    tasks: tuple[str, ...] = ()
    """The route needs a model with one of these, if it names any."""
    options: Mapping[str, Any] = {}
    """For the task, such as `truncate`."""
    notes: Mapping[str, Any] = {}
    """What the task says of the rows, once they have run."""
    size: int
    """The bytes of its body or, once the options are read, of what that unpacks to."""
    is_packed = False
    is_raw = False
    """Whether nearly all of its body is arrays as they lie in memory, which are far quicker to read than text."""
    by_row = False
    """Whether the reply lists the outputs row by row."""
    _merged: ParsedJson | None = None

    @abstractmethod
    def __init__(self, target: Target, query: bytes, headers: dict[bytes, bytes], body: bytes) -> None: ...

    @abstractmethod
    def read_options(self) -> None: ...

    def choose(self, model: ServableHandle) -> MethodSpec:
        """The method that it is for."""
        return model.info.method(self.method, self.input_names)

    def input_names(self) -> Collection[str]:
        """Empty if the inputs have no names. It may be asked on the event loop, so it reads no more than it must."""
        return ()

    @abstractmethod
    def read_inputs(self, method: MethodSpec) -> Values:
        """Values that fit the method's specs, perhaps `Unconverted`. Called once; the body is let go afterwards."""

    @abstractmethod
    def write_reply(
        self, model: ServableHandle, method: MethodSpec, outputs: Values, trace_id: str | None
    ) -> Reply: ...

    def write_event(self, model: ServableHandle, method: MethodSpec, result: Values) -> bytes:
        """For a dialect that sets `wants_events`."""
        raise NotImplementedError

    def write_last_event(self, trace_id: str | None) -> bytes:
        return event({"trace_id": trace_id} if trace_id else {}, b"done")

    def write_results(
        self, model: ServableHandle, method: MethodSpec, results: list[Values], trace_id: str | None
    ) -> Reply:
        """All that a handler has yielded. Where a reply holds only tensors, each gets a first axis for the results."""
        self.by_row, arrays = (
            False,
            [{name: method.output(name).as_tensor(one[name]) for name in one} for one in results],
        )
        if len({frozenset((name, one.shape, one.dtype) for name, one in result.items()) for result in arrays}) > 1:
            raise InvalidInputError("the results differ in their names, shapes or types; ask /predict for them as JSON")
        stacked = {name: np.stack([result[name] for result in arrays]) for name in (arrays[0] if arrays else ())}
        return self.write_reply(model, method, stacked, trace_id)

    @abstractmethod
    def is_binary(self, output: str) -> bool: ...

    @staticmethod
    def parse_for_merging(text: bytes) -> Mergeable:
        """See `merging.py`."""
        raise ValueError

    def merge(self, bodies: Sequence[bytes], parsed: Sequence[Mergeable]) -> None:
        """Takes requests of one form as its body, before its options are read."""
        self._merged = join(self.parse_for_merging, bodies, parsed)

    def can_be_merged(self) -> bool:
        """Whether its options mean the same for a batch as for each of its requests."""
        return not (
            self.trace
            or self.keep
            or self.extra_columns
            or self.options
            or self.is_raw
            or self.session
            or self.wants_events
        )

    def write_own_reply(self, body: Any, model: ServableHandle, method: MethodSpec, outputs: Values) -> Reply:
        """For one of the requests that were merged into this one, whose parsed body this is."""
        return self.write_reply(model, method, outputs, None)

    @staticmethod
    def word_error(status: int, code: str, message: str) -> tuple[int, Any]:
        """The status and the body, in the shape that the dialect's clients read."""
        return status, {"error": message, "code": code}

    @property
    def truncate(self) -> bool | None:
        return self.options.get("truncate")

    @truncate.setter
    def truncate(self, allowed: bool) -> None:
        self.options = {**self.options, "truncate": allowed}

    def remarks(self) -> dict[str, Any]:
        """A reply's fields for cut texts, for categories that a model has not seen, and for a pipeline's versions."""
        rows = np.flatnonzero(self.notes["truncated"]).tolist() if "truncated" in self.notes else None
        counts = {name: int(marks.sum()) for name, marks in self.notes.get("unseen", {}).items()}
        unseen = {name: count for name, count in counts.items() if count}
        remarks = {"truncated": rows, "unseen": unseen, "members": self.notes.get("members")}
        return {name: value for name, value in remarks.items() if value}

    def is_heavy(self, method: MethodSpec | None = None) -> bool:
        """Whether reading its options, or its inputs for a method, could hold up the event loop."""
        if self.size <= _MUCH_TEXT:
            return False
        takes_text = method is not None and any(spec.dtype == "string" for spec in method.inputs)
        return takes_text or not self.is_raw or self.size > _MANY_RAW_BYTES

    def timeout_within(self, most: float) -> float:
        return min(self.timeout, most) if self.timeout else most

    def reply_size(self, outputs: Values) -> int:
        """About how many bytes writing the reply takes. Raises if it is over a limit."""
        written = count_values({name: value for name, value in outputs.items() if not self.is_binary(name)})
        if written > MAX_VALUES:
            raise TooLargeError(
                f"the reply has {written} values, over the limit of {MAX_VALUES} for JSON; "
                "ask for a binary format, such as with Accept: application/x-npz"
            )
        size = sum(getattr(value, "nbytes", 0) for value in outputs.values())
        if size > MAX_REPLY_BYTES:
            raise TooLargeError(f"the reply has {size} bytes, over the limit of {MAX_REPLY_BYTES}; send fewer rows")
        return size + max(size, written * _JSON_BYTES_A_VALUE)


def event(data: Any, name: bytes = b"") -> bytes:
    """A server-sent event. JSON holds no line break, so it is one line."""
    return b"%bdata: %b\n\n" % (name and b"event: %b\n" % name, dumps(data))


def count_values(outputs: Values) -> int:
    count = 0
    for value in outputs.values():
        if type(value) is np.ndarray:
            count += value.size
        elif type(value) is list:
            count += sum(map(np.size if value and type(value[0]) is np.ndarray else length_hint, value)) + len(value)
        else:
            count += length_hint(value)
    return count
