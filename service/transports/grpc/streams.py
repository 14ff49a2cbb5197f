"""One `ModelStreamInfer` call: many requests, which run at once, and whose replies go back as they come."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from modelpool.service.dialects.call import Reply, Target
from modelpool.service.errors import CallerLeftError
from modelpool.service.inference.infer import Inference, infer
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Record
from modelpool.service.transports.grpc.call import StreamCall

MAX_STREAMS = 256
_MOST_IN_HAND = 256
"""Requests that have no answer yet, or whose answer is unsent. The call's next message waits for room."""
_MOST_UNSENT_BYTES = 256 * 1024


class InferStream:
    """It is the Outlet of its own requests."""

    def __init__(
        self, service: Service, new_record: Callable[[], Record], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._service, self._new_record, self._write = service, new_record, write
        self._in_hand: dict[Record, Inference | None] = {}
        self._unsent: deque[bytes] = deque()
        self._unsent_bytes = 0
        self._waiting: list[Callable[[], None]] = []
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self.reading: asyncio.Task[None] | None = None
        """Cancelling it ends the call, once the requests in hand are answered."""

    async def serve(self, context: Any) -> None:
        self.reading = reading = asyncio.create_task(self._read(context))
        reading.add_done_callback(lambda _: self._has_news.set())
        try:
            while self._unsent or self._in_hand or not reading.done():
                await self._has_news.wait()
                self._has_news.clear()
                await self._flush()
        finally:
            reading.cancel()
            for inference in filter(None, [*self._in_hand.values()]):
                inference.end(CallerLeftError())

    def write_event(self, event: bytes) -> None:
        self._unsent.extend(filter(None, [event]))
        self._unsent_bytes += len(event)
        self._has_news.set()

    def when_ready(self, resume: Callable[[], None]) -> None:
        if self._unsent_bytes > _MOST_UNSENT_BYTES:
            self._waiting.append(resume)
        else:
            resume()

    async def _read(self, context: Any) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            record, call = self._new_record(), StreamCall(Target(), b"", {}, bytes(message))
            record.is_inference, self._in_hand[record] = True, None
            del message
            inference = infer(self._service, call, record, partial(self._respond, record, call), self)
            if inference.is_open:
                self._in_hand[record] = inference
                await inference.found()  # so that a session's requests keep their order
            while len(self._in_hand) >= _MOST_IN_HAND or self._unsent_bytes > _MOST_UNSENT_BYTES:
                self._has_room.clear()
                await self._has_room.wait()

    async def _flush(self) -> None:
        while self._unsent:
            await self._write(self._unsent[0])
            self._unsent_bytes -= len(self._unsent.popleft())
        self._has_room.set()
        waiting, self._waiting = self._waiting, []
        for resume in waiting:
            resume()

    def _respond(self, record: Record, call: StreamCall, result: Reply | Exception) -> None:
        del self._in_hand[record]
        if not isinstance(result, Exception):
            record.status = 200
            self.write_event(result[1])
        elif not isinstance(result, CallerLeftError):
            record.status, _, message = self._service.explain(record, result)
            self.write_event(call.write_error(message))
        self._service.byte_budget.set_share(record, 0)
        self._service.observe([record])
