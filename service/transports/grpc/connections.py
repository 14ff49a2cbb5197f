"""Bounds the memory and the time that unread gRPC replies can take, which grpcio itself doesn't."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from time import monotonic
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil

from modelpool.service.access.byte_budget import SMALL, ByteBudget
from modelpool.service.settings import Settings

MAX_CALLS = 1024
"""On one connection at a time. The client holds back any more."""
_SECONDS_TO_READ_WHEN_FULL = 2


def max_stalled_calls(settings: Settings) -> int:
    """grpcio takes in one flow-control window, 64 KiB, for any open call, even if we ask for no message."""
    return max(MAX_CALLS, settings.max_queue_bytes // SMALL)


class Connections:
    """Only the event loop's thread calls it, from a call's own task."""

    port: int

    def __init__(self, byte_budget: ByteBudget, settings: Settings) -> None:
        self._byte_budget, self._seconds = byte_budget, settings.upload_timeout
        self._max_unsent = max_stalled_calls(settings)
        self._unsent_since: dict[Any, float] = {}
        """By each call's context, oldest first."""

    def hold_until_sent(self, reply: bytes, context: Any) -> None:
        """The reply counts against `max_queue_bytes` until the client has read it, or has been dropped."""
        self._byte_budget.check(unsent := SimpleNamespace(held_bytes=0), size := 2 * len(reply))  # grpcio keeps a copy
        self._byte_budget.set_share(unsent, size)
        self._unsent_since[context] = monotonic()
        if len(self._unsent_since) > self._max_unsent:
            oldest = next(iter(self._unsent_since))
            if monotonic() - self._unsent_since[oldest] > _SECONDS_TO_READ_WHEN_FULL:
                del self._unsent_since[oldest]
                self._drop(oldest.peer())

        def release() -> None:
            self._byte_budget.set_share(unsent, 0)
            self._unsent_since.pop(context, None)

        self.drop_unless_ended(context, self._seconds, release)

    def drop_unless_ended(self, context: Any, seconds: float, on_end: Callable[[], None]) -> None:
        timer = self.drop_later(context, seconds)

        def end(_: object) -> None:
            timer.cancel()
            on_end()

        context.add_done_callback(end)

    def drop_later(self, context: Any, seconds: float) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._drop, context.peer())

    def _drop(self, peer: str) -> None:
        """grpcio can't take back a reply that it has begun to send, so this shuts down the connection's socket."""
        client = urlsplit(f"//{unquote(peer.partition(':')[2])}")
        for one in psutil.Process().net_connections("tcp"):
            if one.raddr and (one.laddr.port, one.raddr.port) == (self.port, client.port):
                address = ip_address(one.raddr.ip)
                if str(getattr(address, "ipv4_mapped", None) or address) == client.hostname:
                    with suppress(OSError), socket.socket(fileno=os.dup(one.fd)) as connection:
                        connection.shutdown(socket.SHUT_RDWR)
