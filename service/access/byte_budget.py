"""Bounds the bytes that requests in flight and unsent replies hold together."""

from typing import Protocol

from modelpool.runtime.core.errors import OverloadedError, TooLargeError

SMALL = 64 * 1024
"""Up to this size, bodies are bounded only by their count, so that a flood of large ones can't shut them out."""


class Holder(Protocol):
    held_bytes: int


class ByteBudget:
    """Only the event loop's thread calls it. Whoever holds bytes releases them."""

    def __init__(self, max_body: int, limit: int) -> None:
        self.held_bytes = 0
        self.max_body = max_body
        self._limit = limit

    def check_body(self, size: int, verb: str = "is") -> None:
        if size > self.max_body:
            raise TooLargeError(f"the body {verb} over the limit of {self.max_body} bytes (--max-body)")

    def check(self, holder: Holder, size: int) -> None:
        """Raises unless `size` fits. A holder that is alone may exceed the limit, or it could never be served."""
        others = self.held_bytes - holder.held_bytes
        if size > SMALL and others and others + size > self._limit:
            raise OverloadedError(f"requests in hand already hold {others} bytes (--max-queue-bytes)")

    def hold(self, holder: Holder, size: int) -> None:
        """Raises the holder's share to `size`, if there is room."""
        if size > max(SMALL, holder.held_bytes):
            self.check(holder, size)
            self.set_share(holder, size)

    def set_share(self, holder: Holder, size: int) -> None:
        self.held_bytes += size - holder.held_bytes
        holder.held_bytes = size
