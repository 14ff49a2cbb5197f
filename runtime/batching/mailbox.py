"""Hands calls from a thread that has ended its work to the event loop."""

import asyncio
import contextvars
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress


class Mailbox:
    """Like `call_soon_threadsafe`, but it wakes the loop through a socket, where uvloop uses an eventfd.

    Linux takes a socket's write as a hint that the writer's CPU is about to be free. With no hint, the loop may wait
    for milliseconds behind another run, while that CPU is idle.
    """

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open()  # now, since descriptors may have run out by the first request

    def _open(self) -> None:
        self._process, (self._reader, self._writer) = os.getpid(), socket.socketpair()
        for end in (self._reader, self._writer):
            end.setblocking(False)
            weakref.finalize(self, end.close)

    def listen(self) -> None:
        """From now on the running loop makes the calls."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._process != os.getpid():  # forked, as by gunicorn's --preload: a sibling would take our wake-ups
                self._open()
            self._loop = loop
            # In an empty context, or every call would see the variables of the first request.
            contextvars.Context().run(loop.add_reader, self._reader.fileno(), self._deliver, loop)

    def post(self, call: Callable[[], None]) -> None:
        """For any thread."""
        self._calls.append(call)
        with suppress(BlockingIOError):  # the socket is full, so the loop will wake anyway
            self._writer.send(b"\0")

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        self._reader.recv(4096)
        while self._calls:
            loop.call_soon(self._calls.popleft())
