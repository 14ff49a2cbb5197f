"""Runs the app on uvicorn: listens, loads the models, and shuts down on a signal."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
import uvloop
from pydantic import SecretStr

from modelpool.runtime.batching.mailbox import Mailbox
from modelpool.runtime.core.errors import LoadError, missing_extra
from modelpool.runtime.system.allocator import keep_freed_pages, use_one_heap
from modelpool.service.access.key_file import publishing_admin_key
from modelpool.service.inference.state import Service
from modelpool.service.observers import logs
from modelpool.service.server.app import App
from modelpool.service.server.banner import banner
from modelpool.service.settings import Settings
from modelpool.service.transports.http.batches import Batches
from modelpool.service.transports.http.connection import Connection

logger = logging.getLogger(__name__)

# At Python's usual 700, the collector runs while every batch's requests are alive, and frees nothing.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
_LONGEST_EXIT = 1.5
_TIME_TO_UNLOAD = 0.5


def serve(sources: Sequence[str], settings: Settings) -> None:
    """Serve until a signal comes. Raises LoadError if the server can't start."""
    logs.configure(settings.log_format, settings.log_level)
    use_one_heap()
    keep_freed_pages()
    # Process 1 has no default action for a signal, and a download may not return to Python for minutes.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    generated_key = None if settings.admin_key is not None or settings.admin_key_file else secrets.token_urlsafe(32)
    if generated_key:
        settings = settings.model_copy(update={"admin_key": SecretStr(generated_key)})
    with ThreadPoolExecutor(1) as thread:
        server = _Server(thread.submit(App, partial(Service, sources, settings)).result(), generated_key)
    with _listen(settings) as listener, publishing_admin_key(listener.getsockname()[1], generated_key):
        uvloop.run(server.run_on(listener))


class _Server(uvicorn.Server):
    def __init__(self, app: App, generated_key: str | None) -> None:
        self._generated_key = generated_key
        self._gateway = app.gateway
        self._service, settings = app.gateway.service, app.gateway.service.settings
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=cast(Any, partial(Connection, app.gateway, Batches(app.gateway))),
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        if settings.ssl_keyfile and not settings.ssl_certfile:
            raise LoadError("--ssl-keyfile needs --ssl-certfile")
        try:
            config.load()
        except OSError as error:
            raise LoadError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {error}"
            ) from error
        super().__init__(config)

    async def run_on(self, listener: socket.socket) -> None:
        self._service.scheduler.mailbox = Mailbox()
        if self._service.settings.grpc_port is not None:
            logger.info("gRPC is served on port %d", await _start_grpc(self._service))
        loading, url = self._service.start(strict=True), _url(listener, self.config.is_ssl)
        assert loading is not None
        loading.add_done_callback(lambda _: self._announce(loading, url))
        await self.serve([listener])
        if loading.done() and not loading.cancelled():
            loading.result()
        _exit_in(_LONGEST_EXIT)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Puts a deadline on the shutdown, which a slow upload or an unread reply would hold up for ever."""
        timeout = self._service.repository.longest_timeout()
        longest = self.config.timeout_lame_duck + timeout
        asyncio.get_running_loop().call_later(longest - min(_TIME_TO_UNLOAD, timeout / 2), self._abort_connections)
        _exit_in(longest)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins the shutdown. After SIGTERM, uvicorn serves through the grace period and drains its requests."""
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0
            _exit_in(_LONGEST_EXIT)
        elif self._service.repository.started:
            self.config.timeout_lame_duck = self._service.settings.shutdown_grace  # type: ignore[assignment]
        self._service.stopping = self.should_exit = True

    def _announce(self, loading: asyncio.Task[None], url: str) -> None:
        if self.should_exit or loading.cancelled() or loading.exception():
            self.should_exit = True
            return
        # What exists now lives as long as the server, so the collector needn't walk it again.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        if self._service.settings.log_format == "json":
            logger.info("modelpool is serving at %s", url)
        else:
            # The key is printed only to a terminal, since other output may be kept as a log.
            print(banner(self._gateway, url, self._generated_key if sys.stdout.isatty() else None), flush=True)


async def _start_grpc(service: Service) -> int:
    try:
        from modelpool.service.transports.grpc.server import start
    except ImportError as error:
        raise LoadError(f"--grpc-port {missing_extra('grpc')}") from error
    return await start(service)


def _exit_in(seconds: float) -> None:
    """Forces an exit later, since Python would wait for a thread that is inside a load or a long operator."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    both = settings.host == "::" and socket.has_dualstack_ipv6()
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise LoadError(
            f"can't listen on {settings.host}, port {settings.port}: {error.strerror}; see --host and --port"
        ) from error


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
