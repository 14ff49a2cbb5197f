"""Runs the app on uvicorn, from the first socket to the last signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from types import FrameType

import uvicorn
import uvloop

from modelpool.runtime.errors import LoadError
from modelpool.runtime.memory import use_one_heap
from modelpool.service import logs
from modelpool.service.app import App
from modelpool.service.banner import banner
from modelpool.service.http.connection import Connection
from modelpool.service.settings import Settings
from modelpool.service.state import Service

logger = logging.getLogger(__name__)

# At Python's usual 700, the collector runs while every batch's requests are alive, and frees nothing.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000
_LONGEST_EXIT = 1.5


def serve(sources: Sequence[str], settings: Settings) -> None:
    """Serve until a signal comes. Raises LoadError if the server can't start."""
    logs.configure(settings.log_format, settings.log_level)
    use_one_heap()
    service = Service(sources, settings)
    server = _Server(service)
    with _listen(settings) as listener:
        uvloop.run(server.run_on(listener))


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._service, settings = service, service.settings
        config = uvicorn.Config(
            App(service).unwrapped(),
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            # Longer than the idle timeouts of common proxies, or they would reuse a connection as we close it.
            timeout_keep_alive=75,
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
        loading = self._service.start()
        loading.add_done_callback(lambda _: self._announce(loading, _url(listener, self.config.is_ssl)))
        await self.serve([listener])
        if loading.done() and not loading.cancelled():
            loading.result()
        _exit_soon()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn then serves through the grace period, and waits for the requests in hand, which have deadlines."""
        if sig == signal.SIGINT:
            self.config.timeout_lame_duck = 0
            _exit_soon()
        elif self._service.repository.started:
            self.config.timeout_lame_duck = self._service.settings.shutdown_grace  # type: ignore[assignment]
        self._service.stopping = self.should_exit = True

    def _announce(self, loading: asyncio.Task[None], url: str) -> None:
        if loading.cancelled() or loading.exception():
            self.should_exit = True
            return
        # What exists now lives as long as the server, so the collector needn't walk it again.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        if self._service.settings.log_format == "json":
            logger.info("modelpool is serving at %s", url)
        else:
            print(banner(self._service, url), flush=True)


def _exit_soon() -> None:
    """Python waits for its threads at exit, and nothing can stop one that is inside a load or a long operator."""
    timer = threading.Timer(_LONGEST_EXIT, os._exit, [0])
    timer.daemon = True
    timer.start()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise LoadError(f"can't listen on {settings.host}, port {settings.port}: {error.strerror}") from error


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
