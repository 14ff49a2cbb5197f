"""One name and its versions."""

import asyncio
import logging
from dataclasses import dataclass

from modelpool.runtime.engines import choose_engine
from modelpool.runtime.errors import ModelpoolError, NotFoundError, NotReadyError, quote, unknown
from modelpool.runtime.repository.deployment import Deployment, State
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.policy import preference
from modelpool.runtime.repository.scanner import Listing, Snapshot

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VersionStatus:
    name: str
    version: str | None
    state: State
    engine: str | None
    error: str | None = None


class ServedModel:
    """Keeps the versions in memory in step with those on disk. Only the event loop's thread calls it."""

    def __init__(self, name: str, listing: Listing, loader: Loader) -> None:
        self.name = name
        self.listing = listing
        self.serving: dict[str, Deployment] = {}
        """The default version comes first."""
        self.default: Deployment | None = None
        self._loader = loader
        self._failures: dict[int, tuple[Snapshot, str]] = {}
        self._turn = asyncio.Lock()

    def find(self, version: str | None) -> Deployment:
        if deployment := self.default if version is None else self.serving.get(version.lstrip("0") or version[:1]):
            return deployment
        rows = self.status()
        if version is not None:
            rows = [row for row in rows if row.version == version]
            if not rows and self.default:
                raise NotFoundError(f"model {quote(self.name)}: {unknown('version', version, self.serving)}")
        row = (rows or self.status())[0]
        why = f"failed to load: {row.error}" if row.state == "failed" else f"is {row.state}"
        raise NotReadyError(f"model {quote(self.name)} {why}")

    def status(self) -> list[VersionStatus]:
        """The served versions, the default first, and then any that failed. Never empty."""
        problem = self._problem()
        rows = [
            VersionStatus(self.name, version, deployment.state, deployment.pool.program.engine, problem)
            for version, deployment in self.serving.items()
        ]
        if not rows and problem:
            return [VersionStatus(self.name, None, "failed", None, problem)]
        failed = [self._row(snapshot, "failed", why) for _, (snapshot, why) in sorted(self._failures.items())[::-1]]
        if not rows and (untried := self._untried()):
            rows.append(self._row(untried, "loading"))
        return rows + failed

    async def sync(self) -> None:
        """Load the wanted versions, switch to them, and only then free the others."""
        async with self._turn:
            listing, wanted = self.listing, dict[str, Deployment]()
            self._failures = {n: entry for n, entry in self._failures.items() if listing.versions.get(n) == entry[0]}
            for number in preference(listing.versions, listing.settings.version):
                if deployment := await self._best_of(listing, number):
                    wanted[deployment.version] = deployment
                elif number == listing.settings.version:
                    break
                if len(wanted) == listing.settings.keep_versions:
                    break
            if wanted:
                await self._switch_to(wanted)

    async def unload(self) -> None:
        async with self._turn:
            await self._switch_to({})

    async def _best_of(self, listing: Listing, number: int) -> Deployment | None:
        """A version as it is on disk if that loads, or else as it was when it last did."""
        snapshot, current = listing.versions[number], self.serving.get(str(number))
        if (current and current.snapshot == snapshot) or number in self._failures or number not in listing.settled:
            return current
        try:
            deployment = await self._loader.load(snapshot)
        except Exception as error:
            expected = isinstance(error, ModelpoolError)
            self._failures[number] = snapshot, str(error) if expected else "an internal error; see the server's log"
            logger.error("%s version %d failed: %s", quote(self.name), number, error, exc_info=not expected)
            return current
        logger.info("%s version %d is ready", quote(self.name), number)
        return deployment

    async def _switch_to(self, wanted: dict[str, Deployment]) -> None:
        retired = [deployment for deployment in self.serving.values() if deployment not in wanted.values()]
        self.serving, self.default = wanted, next(iter(wanted.values()), None)
        await asyncio.gather(*map(self._loader.unload, retired))

    def _problem(self) -> str | None:
        listing = self.listing
        if listing.problem is None and listing.settings.version not in (None, *listing.versions):
            return f"its settings pin version {listing.settings.version}, which isn't there"
        return listing.problem

    def _untried(self) -> Snapshot | None:
        order = preference(self.listing.versions, self.listing.settings.version)
        candidates = order if self.listing.settings.version is None else order[:1]
        return next((self.listing.versions[number] for number in candidates if number not in self._failures), None)

    def _row(self, snapshot: Snapshot, state: State, error: str | None = None) -> VersionStatus:
        engine = snapshot.options.engine or choose_engine(snapshot.file.path, None).name
        return VersionStatus(self.name, str(snapshot.file.version), state, engine, error)
