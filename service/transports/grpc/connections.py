"""Bounds the memory and the time that one gRPC connection can hold, which grpcio itself doesn't."""

import asyncio
import os
import socket
from contextlib import suppress
from ipaddress import ip_address
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote, urlsplit
from weakref import WeakValueDictionary

import grpc
import psutil

from modelpool.runtime.core.errors import InvalidInputError
from modelpool.service.access.byte_budget import ByteBudget
from modelpool.service.errors import UploadTimeoutError
from modelpool.service.observers.record import Record
from modelpool.service.settings import Settings

MAX_CALLS = 1024
"""On one connection at a time. The client holds back any more."""


class Connections:
    """Only the event loop's thread calls it, from a call's own task."""

    port: int

    def __init__(self, byte_budget: ByteBudget, settings: Settings) -> None:
        self._byte_budget, self._seconds = byte_budget, settings.upload_timeout
        # A message's size is known only once it has arrived whole, so only this many may be arriving.
        self._most_reads = max(1, settings.max_queue_bytes // settings.max_body)
        self._reads: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def read(self, context: Any) -> bytes:
        try:
            async with self._reads.setdefault(context.peer(), asyncio.Semaphore(self._most_reads)):
                async with asyncio.timeout(self._seconds):
                    message = await context.read()
        except TimeoutError:
            raise UploadTimeoutError(
                f"the message took over {self._seconds:g} seconds to arrive (--upload-timeout)"
            ) from None
        if message is grpc.aio.EOF:
            raise InvalidInputError("the call has no message")
        return bytes(message)

    def hold_until_sent(self, record: Record, reply: bytes, context: Any) -> None:
        """The reply counts against `max_queue_bytes` until the client has taken it, or has been dropped."""
        self._byte_budget.check(record, size := 2 * len(reply))  # grpcio keeps a copy
        self._byte_budget.set_share(unsent := SimpleNamespace(held_bytes=0), size)
        timer = asyncio.get_running_loop().call_later(self._seconds, self._drop, context.peer())

        def release(_: object) -> None:
            timer.cancel()
            self._byte_budget.set_share(unsent, 0)

        context.add_done_callback(release)

    def _drop(self, peer: str) -> None:
        """grpcio can't take back a reply that it has begun to send, so the socket is shut from under it."""
        client = urlsplit(f"//{unquote(peer.partition(':')[2])}")
        for one in psutil.Process().net_connections("tcp"):
            if one.raddr and (one.laddr.port, one.raddr.port) == (self.port, client.port):
                address = ip_address(one.raddr.ip)
                if str(getattr(address, "ipv4_mapped", None) or address) == client.hostname:
                    with suppress(OSError), socket.socket(fileno=os.dup(one.fd)) as connection:
                        connection.shutdown(socket.SHUT_RDWR)
