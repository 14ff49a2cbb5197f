"""Installs versions' environments on threads of their own, so that a slow one holds up no other load."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from modelpool.runtime.core.errors import quote
from modelpool.runtime.engines.contract import Environment, LoadOptions
from modelpool.runtime.environments.building import environment_for
from modelpool.runtime.environments.needs import may_have_needs
from modelpool.runtime.environments.uv import Watcher
from modelpool.runtime.sources.layout import StoredVersion

logger = logging.getLogger(__name__)

_MOST_INSTALLS, _SECONDS_BETWEEN_LOOKS = 256, 0.1


class SupersededError(Exception):
    """The version is no longer the one to load."""


class Installs:
    """Only the event loop's thread calls it."""

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._threads = ThreadPoolExecutor(_MOST_INSTALLS, "modelpool-install")
        self._watched: dict[Watcher, StoredVersion] = {}

    def progress(self, name: str) -> dict[int, str]:
        """What is being installed for a model, by version."""
        return {one.number: it.progress for it, one in self._watched.items() if one.name == name and it.progress}

    async def provide(self, stored: StoredVersion, is_superseded: Callable[[], bool] = bool) -> Environment | None:
        if stored.manifest.problem or not may_have_needs(stored.manifest):
            return None
        watcher = Watcher(lambda text: logger.info("%s version %d: %s", quote(stored.name), stored.number, text))
        self._watched[watcher] = stored
        work = asyncio.wrap_future(self._threads.submit(environment_for, stored.manifest, self._options, watcher))
        try:
            while not (await asyncio.wait([work], timeout=_SECONDS_BETWEEN_LOOKS))[0]:
                if watcher.progress and is_superseded():
                    raise SupersededError
            return work.result()
        finally:
            watcher.is_wanted = False
            work.cancel()
            del self._watched[watcher]

    def release(self, environment: Environment) -> None:
        """It blocks, and is for any thread."""
        environment.entry.release()
        if self._options.environments:
            self._options.environments.evict()

    def close(self) -> None:
        for watcher in self._watched:
            watcher.is_wanted = False
        self._threads.shutdown(wait=False, cancel_futures=True)
