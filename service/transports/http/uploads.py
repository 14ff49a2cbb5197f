"""Reads request bodies within the limits on their size, their time, and the bytes that all of them hold."""

import asyncio
import base64
import hashlib
import io
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote
from modelpool.service.access.byte_budget import ByteBudget
from modelpool.service.errors import UploadTimeoutError
from modelpool.service.formats.compression import decompress
from modelpool.service.transports.http.exchange import Exchange

NextChunk: TypeAlias = Callable[[], Awaitable[tuple[bytes, bool]]]


class Uploads:
    """Only the event loop's thread calls it."""

    def __init__(self, byte_budget: ByteBudget, scheduler: Scheduler, seconds: float) -> None:
        self.seconds = seconds
        self._byte_budget = byte_budget
        self._scheduler = scheduler

    def timeout_error(self) -> UploadTimeoutError:
        return UploadTimeoutError(f"the body took over {self.seconds:g} seconds to arrive (--upload-timeout)")

    async def read(self, next_chunk: NextChunk, exchange: Exchange) -> bytes:
        # Only what has arrived is counted, or a few stalled uploads could fill the byte budget.
        byte_budget, declared = self._byte_budget, int(exchange.headers.get(b"content-length", 0))
        byte_budget.check_body(declared)
        byte_budget.check(exchange, declared)
        content, received, more = io.BytesIO(), 0, True
        try:
            async with asyncio.timeout(self.seconds):
                while more:
                    chunk, more = await next_chunk()
                    content.write(chunk)
                    byte_budget.check_body(received := received + len(chunk))
                    byte_budget.hold(exchange, received)
        except TimeoutError:
            raise self.timeout_error() from None
        body = content.getvalue()
        if (coding := exchange.headers.get(b"content-encoding", b"").lower()) not in (b"", b"identity"):
            body = await self._scheduler.compute(partial(decompress, body, coding, byte_budget.max_body))
            byte_budget.hold(exchange, len(body))
        return body

    async def save(
        self,
        next_chunk: NextChunk,
        exchange: Exchange,
        limit: int,
        file: IO[bytes],
        what: str = "the training data",
        flag: str = "--max-training-data",
    ) -> None:
        """Writes training data or a push to a file, outside the byte budget. It times out only if it stalls."""
        size, more = int(exchange.headers.get(b"content-length", 0)), True
        while more and size <= limit:
            try:
                chunk, more = await asyncio.wait_for(next_chunk(), self.seconds)
            except TimeoutError:
                raise UploadTimeoutError(f"the body stalled for {self.seconds:g} seconds (--upload-timeout)") from None
            await asyncio.to_thread(file.write, chunk)
            size = max(size, file.tell())
        if size > limit:
            raise TooLargeError(f"{what} is over the limit of {limit} bytes ({flag})")
        file.flush()


def check_digest(upload: Path, header: str) -> None:
    """Checks a saved upload against the value of its Content-Digest header."""
    if not (stated := re.search(r"sha-256=:([\w+/=]+):", header, re.IGNORECASE)):
        raise InvalidInputError(f"Content-Digest must be sha-256=:BASE64:, got {quote(header)}")
    with upload.open("rb") as file:
        if base64.b64encode(hashlib.file_digest(file, "sha256").digest()).decode() != stated[1]:
            raise InvalidInputError(
                "the upload doesn't match its Content-Digest, so it was changed or cut short; push it again"
            )
