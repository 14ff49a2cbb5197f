"""What a connection and its requests need of each other."""

from abc import abstractmethod
from typing import Protocol

from modelpool.service.http.wire import Wire


class Link(Wire):
    """What a request needs of its connection."""

    client: str | None

    @abstractmethod
    def pace_reading(self) -> None: ...

    @abstractmethod
    def end_request(self) -> None:
        """Called once by each request that has been started."""


class Request(Protocol):
    """The connection fills in the body as it arrives."""

    chunks: list[bytes]
    complete: bool
    """Whether all of the body has arrived."""
    has_begun_reply: bool

    def advance(self) -> None:
        """Called whenever it is first in line, and there is news: more of its body, or its turn."""

    def await_rest(self) -> None:
        """Called when it is first in line, and the client has paused before the end of its body."""

    def abandon(self) -> None:
        """The client has gone."""
