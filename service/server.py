"""Runs the app on uvicorn."""

import asyncio
import gc
import logging
import socket
from collections.abc import Sequence

import uvicorn
import uvloop

from modelpool.runtime.errors import LoadError
from modelpool.runtime.memory import use_one_heap
from modelpool.service.app import App
from modelpool.service.banner import banner
from modelpool.service.http.connection import Connection
from modelpool.service.settings import Settings
from modelpool.service.state import Service

# At Python's usual 700, the collector runs while every batch's requests are alive, and frees nothing.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def serve(sources: Sequence[str], settings: Settings) -> None:
    """Serve until a signal comes. Raises LoadError if the server can't start."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelpool").setLevel(logging.INFO)
    use_one_heap()
    service = Service(sources, settings)
    config = uvicorn.Config(
        App(service).gateway.handle,
        interface="asgi3",
        http=Connection,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than the idle timeouts of common proxies, or they would reuse a connection as we close it.
        timeout_keep_alive=75,
    )
    with _listen(settings) as listener:
        uvloop.run(_run(uvicorn.Server(config), service, listener))


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise LoadError(f"can't listen on {settings.host}, port {settings.port}: {error.strerror}") from error


async def _run(server: uvicorn.Server, service: Service, listener: socket.socket) -> None:
    url = _url(listener)

    def announce(loading: asyncio.Task[None]) -> None:
        if loading.cancelled() or loading.exception():
            server.should_exit = True
            return
        # What exists now lives as long as the server, so the collector needn't walk it again.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        print(banner(service, url), flush=True)

    loading = service.start()
    loading.add_done_callback(announce)
    await server.serve([listener])
    if loading.done() and not loading.cancelled():
        loading.result()


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
