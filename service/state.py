"""What the routes share."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from modelpool.runtime.cgroup import cpu_budget
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.repository import Repository
from modelpool.runtime.repository.sources import resolve
from modelpool.service.settings import Settings

DEMO = Path(__file__).parent / "demo" / "digits.onnx"


class Service:
    """The models and settings behind one app. Making it finds the sources; `start` loads them."""

    def __init__(self, sources: Sequence[str], settings: Settings) -> None:
        self.settings = settings
        loader = Loader(settings.cpus or cpu_budget(), LoadOptions())
        resolved = [resolve(source) for source in sources or [str(DEMO)]]
        self.repository = Repository(resolved, settings, loader, settings.default_model)
        self.loading: asyncio.Task[None] | None = None

    def start(self) -> asyncio.Task[None]:
        """Begin to load, in the background, so that health probes are answered meanwhile."""
        if self.loading is None:
            self.loading = asyncio.create_task(self.repository.start())
        return self.loading

    async def close(self) -> None:
        if self.loading is not None:
            self.loading.cancel()
        await self.repository.close()
