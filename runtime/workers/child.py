"""A worker's side, once the fork server has made it."""

import ctypes
import fcntl
import os
import pkgutil
import signal
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from modelpool.runtime.core.errors import EngineError, LoadError, ModelpoolError, TemporaryLoadError, is_temporary
from modelpool.runtime.system.allocator import trim_allocator
from modelpool.runtime.workers.channel import Channel
from modelpool.runtime.workers.journal import Journal


def serve(channel: Channel, journal: Journal) -> NoReturn:
    """The first message makes the object that later messages call. That gets both of these as attributes."""
    _die_with_the_server()
    made: list[Any] = []
    try:
        kind, arguments = channel.receive()
        make = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
        channel.send(_attempt(lambda: made.append(make(*arguments))))
        for one in made:
            one.channel, one.journal = channel, journal
        trim_allocator()
        while True:
            name, arguments = channel.receive()
            channel.send(_attempt(getattr(made[0], name), *arguments))
            del arguments
    except (EOFError, ConnectionError):
        os._exit(0)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except LoadError as error:  # its cause can't cross to the parent
        return TemporaryLoadError(str(error)) if is_temporary(error) else error
    except ModelpoolError as error:
        return error
    except Exception as error:  # noqa: BLE001 - the parent logs it
        traceback.print_exc()
        cause = f" ({error.strerror})" if isinstance(error, OSError) else ""
        return EngineError(f"the engine failed with {type(error).__name__}{cause}; see the server's log")


def _die_with_the_server() -> None:
    """The kernel sends SIGIO when the server's end of stdin closes, which ends even a call that holds the GIL."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGIO, libc._exit)  # macOS ignores it by default, and a Python handler would need the GIL
