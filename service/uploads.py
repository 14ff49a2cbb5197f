"""Reads request bodies within the limits on their size, their time, and the bytes that all of them hold."""

import asyncio
from typing import IO

from modelpool.runtime.errors import OverloadedError, TooLargeError
from modelpool.service.compression import decompress
from modelpool.service.errors import CallerLeftError, UploadTimeoutError
from modelpool.service.exchange import Exchange
from modelpool.service.http import WHOLE_REQUEST

# Smaller bodies are bounded by their count, so that a flood of large ones can't shut them out.
_SMALLEST_COUNTED = 64 * 1024


class Uploads:
    """Only the event loop's thread calls it. Whoever calls `read` calls `release` once the request is over."""

    def __init__(self, max_body: int, max_held: int, seconds: float) -> None:
        self.held_bytes = 0
        self._max_body = max_body
        self._max_held = max_held
        self._seconds = seconds

    async def read(self, exchange: Exchange) -> bytes:
        if cycle := exchange.scope.get(WHOLE_REQUEST):  # the usual case, in which a timer would cost more than the read
            body: bytes = cycle.take_body()
            if len(body) > _SMALLEST_COUNTED or len(body) > self._max_body:
                self._hold(exchange, len(body))
        else:
            body = await self._read_in_time(exchange)
        if (coding := exchange.headers.get(b"content-encoding")) and (coding := coding.lower()) != b"identity":
            body = await asyncio.to_thread(decompress, body, coding, self._max_body)
            self._hold(exchange, len(body))
        return body

    async def save(self, exchange: Exchange, file: IO[bytes], limit: int) -> None:
        """Training data goes to a file, so that it takes no room from requests. Only a stall times it out."""
        size, more = int(exchange.headers.get(b"content-length", 0)), True
        while more and size <= limit:
            try:
                chunk, more = await asyncio.wait_for(_next_chunk(exchange), self._seconds)
            except TimeoutError:
                raise UploadTimeoutError(f"the body stalled for {self._seconds:g} seconds (--upload-timeout)") from None
            await asyncio.to_thread(file.write, chunk)
            size = max(size, file.tell())
        if size > limit:
            raise TooLargeError(f"the training data is over the limit of {limit} bytes (--max-training-data)")
        file.flush()

    def release(self, exchange: Exchange) -> None:
        self.held_bytes -= exchange.held_bytes
        exchange.held_bytes = 0

    async def _read_in_time(self, exchange: Exchange) -> bytes:
        # Only what has arrived is counted, or a few stalled uploads could claim all the room.
        self._check(exchange, int(exchange.headers.get(b"content-length", 0)))
        chunks, received, more = [], 0, True
        try:
            async with asyncio.timeout(self._seconds):
                while more:
                    chunk, more = await _next_chunk(exchange)
                    chunks.append(chunk)
                    self._hold(exchange, received := received + len(chunk))
        except TimeoutError:
            raise UploadTimeoutError(
                f"the body took over {self._seconds:g} seconds to arrive (--upload-timeout)"
            ) from None
        return b"".join(chunks)

    def _check(self, exchange: Exchange, size: int) -> None:
        if size > self._max_body:
            raise TooLargeError(f"the body is over the limit of {self._max_body} bytes (--max-body)")
        others = self.held_bytes - exchange.held_bytes
        if size > _SMALLEST_COUNTED and others and others + size > self._max_held:
            raise OverloadedError(f"requests in hand already hold {others} bytes (--max-queue-bytes)")

    def _hold(self, exchange: Exchange, size: int) -> None:
        self._check(exchange, size)
        if size > _SMALLEST_COUNTED:
            self.held_bytes += size - exchange.held_bytes
            exchange.held_bytes = size


async def _next_chunk(exchange: Exchange) -> tuple[bytes, bool]:
    message = await exchange.receive()
    if message["type"] != "http.request":
        raise CallerLeftError
    return message.get("body", b""), message.get("more_body", False)
