"""Bounds the memory that unfinished gRPC messages take, on all connections together.

grpcio shows a message only once it is whole, so its bytes can't be counted as they arrive. But it takes in no more than
one flow-control window of a message until we ask for it. So the bound is on how many messages we ask for at a time.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Any

import grpc

from modelpool.runtime.core.errors import OverloadedError
from modelpool.service.errors import UploadTimeoutError
from modelpool.service.settings import Settings
from modelpool.service.transports.grpc.connections import Connections, max_stalled_calls

# A stall is counted in ticks, so that a pause of the event loop is not blamed on the clients.
_TICK_SECONDS, _TICKS_IN_A_STALL = 0.1, 10
_SECONDS_TO_TAKE_A_REFUSAL = 5


@dataclass(eq=False)
class _Read:
    peer: str
    deadline: asyncio.Timeout
    slot: asyncio.Future[None] | None = None
    refusal: str | None = None

    def refuse(self, cause: str) -> None:
        if not self.deadline.expired():
            self.refusal = cause
            self.deadline.reschedule(0)


class MessageReader:
    """Each message that is being read has a slot, and other calls wait for one. Only the event loop calls it.

    If calls wait and no message ends for a second, the newest read is refused, so that the older ones can finish.
    Its slot goes to the connection with the fewest unread calls, so stalled clients can't keep it among themselves.
    """

    def __init__(self, settings: Settings, connections: Connections) -> None:
        self._seconds, self._connections = settings.upload_timeout, connections
        self._slots = max(2, settings.max_queue_bytes // settings.max_body)
        self._max_waiting = max_stalled_calls(settings)
        # Both are ordered sets, oldest first.
        self._reading: dict[_Read, None] = {}
        self._waiting: dict[_Read, None] = {}
        self._unread_by_peer: Counter[str] = Counter()
        self._stall_watcher: asyncio.Task[None] | None = None
        self._idle_ticks = 0
        self._has_stalled = False

    async def read(self, context: Any) -> bytes | None:
        """The call's next message, or None at its end. If it raises, end the call with `context.abort`."""
        read = _Read(context.peer(), asyncio.timeout(self._seconds))
        try:
            async with read.deadline:
                await self._take_slot(read)
                message = await context.read()
        except TimeoutError:
            # grpcio keeps the unfinished message until the call's status has been sent.
            self._connections.drop_unless_ended(context, _SECONDS_TO_TAKE_A_REFUSAL, lambda: self._release(read))
            if read.refusal:
                raise OverloadedError(f"{read.refusal} (--max-queue-bytes)") from None
            raise UploadTimeoutError(
                f"the message took over {self._seconds:g} seconds to arrive (--upload-timeout)"
            ) from None
        except BaseException:
            self._release(read)
            raise
        self._release(read)
        return None if message is grpc.aio.EOF else bytes(message)

    async def _take_slot(self, read: _Read) -> None:
        self._unread_by_peer[read.peer] += 1
        if len(self._reading) < self._slots:
            self._reading[read] = None
            return
        read.slot = asyncio.get_running_loop().create_future()
        self._waiting[read] = None
        if len(self._waiting) > self._max_waiting:
            del self._waiting[oldest := max(self._waiting, key=lambda one: self._unread_by_peer[one.peer])]
            oldest.refuse(f"{self._max_waiting} calls are already waiting to send their messages")
        if self._stall_watcher is None or self._stall_watcher.done():
            self._stall_watcher = asyncio.create_task(self._watch_for_stalls())
        await read.slot

    def _release(self, read: _Read) -> None:
        self._unread_by_peer[read.peer] -= 1
        if not self._unread_by_peer[read.peer]:
            del self._unread_by_peer[read.peer]
        self._waiting.pop(read, None)
        if read in self._reading:
            del self._reading[read]
            self._idle_ticks = 0
        while self._waiting and len(self._reading) < self._slots:
            del self._waiting[chosen := self._next_waiting()]
            if chosen.slot and not chosen.slot.cancelled():
                self._reading[chosen] = None
                chosen.slot.set_result(None)

    def _next_waiting(self) -> _Read:
        if not self._has_stalled:
            return next(iter(self._waiting))
        first = min(self._waiting, key=lambda one: self._unread_by_peer[one.peer])
        if self._unread_by_peer[first.peer] == 1:
            return first
        # A proxy's connection has many callers, and its calls that have waited longest are likely the stalled ones.
        return next(one for one in reversed(self._waiting) if one.peer == first.peer)

    async def _watch_for_stalls(self) -> None:
        while self._waiting:
            await asyncio.sleep(_TICK_SECONDS)
            self._idle_ticks += 1
            if self._waiting and self._idle_ticks >= _TICKS_IN_A_STALL:
                self._has_stalled = True
                next(reversed(self._reading)).refuse(
                    f"{self._slots} messages are arriving slowly, and other calls are waiting"
                )
        self._has_stalled = False
