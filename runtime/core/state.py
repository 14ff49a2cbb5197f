"""What a model remembers of one caller between requests."""

import asyncio
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["tensors", "handler", "clone"]


class State:
    """A request's changes are staged, and count only once it has been answered. Only the event loop calls it."""

    clone: Any = None
    """A Predictor on loan, for an engine that keeps state of its own."""
    is_spoiled = False
    """Whether the clone has run for a request that has not been answered. That can't be undone."""

    def __init__(self) -> None:
        self._kept: dict[Kind, tuple[Any, int]] = {}
        self._staged: dict[Kind, tuple[Any, int]] = {}

    @property
    def size(self) -> int:
        """Its bytes, with what is staged."""
        return sum(size for _, size in (self._kept | self._staged).values())

    def get(self, kind: Kind) -> Any:
        return (self._staged.get(kind) or self._kept.get(kind) or [None])[0]

    def stage(self, kind: Kind, value: Any, size: int) -> None:
        self._staged[kind] = value, size

    def commit(self) -> None:
        self._kept, self._staged, self.is_spoiled = self._kept | self._staged, {}, False

    def roll_back(self) -> None:
        self._staged = {}

    def close(self) -> None:
        self._kept, self._staged, clone, self.clone = {}, {}, self.clone, None
        if clone is not None:
            asyncio.get_running_loop().run_in_executor(None, clone.close)
