"""What every dialect turns a request into."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from modelpool.runtime.specs import MethodSpec, Values

Headers: TypeAlias = list[tuple[bytes, bytes]]
JSON_TYPE = (b"content-type", b"application/json")


class Target(NamedTuple):
    """What a route's path says."""

    model: str | None = None
    version: str | None = None


@dataclass(slots=True)
class Message:
    """A request as it came, once decompressed."""

    target: Target
    query: bytes
    headers: dict[bytes, bytes]
    body: bytes
    max_bytes: int


class Call(ABC):
    """One inference request. Making it reads the options; tensors wait until the model, and so their types, is known.

    A large request's methods are called off the event loop, one at a time.
    """

    model: str | None = None
    version: str | None = None
    method: str | None = None
    outputs: list[str] | None = None
    timeout: float | None = None
    trace: bool | None = None
    by_row = False
    """Whether the reply lists the outputs row by row."""
    trace_id: str | None = None
    """Set before the reply is written, if the caller asked for a trace."""

    @abstractmethod
    def __init__(self, message: Message) -> None: ...

    @abstractmethod
    def read_inputs(self, method: MethodSpec) -> Values:
        """Arrays that match the method's specs. Called once; the body is let go afterwards."""

    @abstractmethod
    def write_reply(self, model: str, version: str, method: MethodSpec, outputs: Values) -> tuple[Headers, bytes]: ...
