"""Hands calls from a thread that has ended its work to the event loop."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Mailbox:
    """Like `call_soon_threadsafe`, but it wakes the running loop through a socket, where uvloop uses an eventfd.

    Linux takes a socket's write as a hint that the writer's CPU is about to be free. With no hint, the loop may wait
    for milliseconds behind another run, while that CPU is idle. It is for a loop that lasts as long as the process.
    """

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._loop = asyncio.get_running_loop()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._loop.add_reader(self._reader.fileno(), self._deliver)

    def post(self, call: Callable[[], None]) -> None:
        """For any thread."""
        self._calls.append(call)
        with suppress(BlockingIOError):  # the socket is full, so the loop will wake anyway
            self._writer.send(b"\0")

    def _deliver(self) -> None:
        self._reader.recv(4096)
        while self._calls:
            self._loop.call_soon(self._calls.popleft())
