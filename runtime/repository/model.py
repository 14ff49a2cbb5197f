"""One name and its versions."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass

from modelpool.runtime.engines import choose_engine
from modelpool.runtime.errors import (
    ConflictError,
    DeadlineExceededError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    quote,
    unknown,
)
from modelpool.runtime.repository.deployment import Deployment, State
from modelpool.runtime.repository.loader import Loader
from modelpool.runtime.repository.policy import Overrides
from modelpool.runtime.repository.scanner import Listing, Snapshot

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VersionStatus:
    name: str
    version: str | None
    state: State
    engine: str | None
    error: str | None = None
    candidate: bool = False
    warning: str | None = None


@dataclass(frozen=True)
class _Failure:
    snapshot: Snapshot
    reason: str
    lacked_room: bool


class ServedModel:
    """Keeps the versions in memory in step with those on disk. Only the event loop's thread calls it."""

    def __init__(self, name: str, listing: Listing, loader: Loader) -> None:
        self.name = name
        self.listing = listing
        self.serving: dict[str, Deployment] = {}
        """The default version comes first."""
        self.default: Deployment | None = None
        self.overrides = Overrides()
        self.events: Counter[str] = Counter()
        self._loader = loader
        self._failures: dict[int, _Failure] = {}
        self._retiring: set[Deployment] = set()
        self._turn = asyncio.Lock()
        self._waiters = 0
        self._waking: asyncio.Task[None] | None = None
        self._dormant = False
        """Whether it is left out of memory, for the budget's sake, until a request comes."""

    def loaded(self, version: str | None) -> Deployment | None:
        return self.default if version is None else self.serving.get(version.lstrip("0") or version[:1])

    async def find(self, version: str | None, timeout: float | None = None) -> Deployment:
        """Loads a dormant model, or a candidate, first. Lease the result before the next `await`."""
        if self.loaded(version) is None and not self.overrides.unloaded and (self._summon(version) or self._dormant):
            await self._wake(version, timeout)
        return self.find_loaded(version)

    def find_loaded(self, version: str | None) -> Deployment:
        if deployment := self.loaded(version):
            return deployment
        rows = [row for row in self.status() if version in (None, row.version)]
        if version is not None and not rows and self.default:
            raise NotFoundError(f"model {quote(self.name)}: {unknown('version', version, self.serving)}")
        row = (rows or self.status())[0]
        why = f"failed to load: {row.error}" if row.state == "failed" else f"is {row.state}"
        raise NotReadyError(f"model {quote(self.name)} {why}")

    def check_ready(self, version: str | None) -> None:
        """A model that a request would load counts as ready."""
        resting = self._dormant and not self.overrides.unloaded and self._untried()
        loadable = self.listing.candidates - self._failures.keys() - self.overrides.withheld
        if self.default and self._candidate(version) in loadable:
            return
        if not resting or version not in (None, *map(str, self.listing.versions)):
            self.find_loaded(version)

    def status(self) -> list[VersionStatus]:
        """The served versions, the default first, then any on their way in or out, then failures, then candidates."""
        problem, candidates = self._problem(), self.listing.candidates
        rows = [
            VersionStatus(
                self.name,
                version,
                "ready",
                deployment.pool.program.engine,
                problem,
                int(version) in candidates,
                deployment.warning,
            )
            for version, deployment in self.serving.items()
        ]
        if not rows and problem:
            return [VersionStatus(self.name, None, "failed", None, problem)]
        if not rows and (untried := self._untried()):
            resting = self.overrides.unloaded or (self._dormant and not self._waiters)
            rows.append(self._row(untried, "unloaded" if resting else "loading"))
        rows = [row for row in rows if row.state != "unloaded" or not self._retiring]
        rows += [self._row(deployment.snapshot, "unloading") for deployment in self._retiring]
        failures = (failure for _, failure in sorted(self._failures.items(), reverse=True))
        rows += [
            self._row(one.snapshot, "failed", one.reason) for one in failures if self.serving or not one.lacked_room
        ]
        waiting = sorted(candidates - {int(row.version) for row in rows if row.version}, reverse=True)
        rows = rows or [VersionStatus(self.name, None, "unloaded", None)]
        return rows + [self._row(self.listing.versions[number], "unloaded") for number in waiting]

    def released_versions(self) -> list[str]:
        """Those in memory, without the candidates."""
        return sorted(self.serving.keys() - map(str, self.listing.candidates), key=int)

    async def refresh(self) -> None:
        """Follow the files. A model that isn't in memory is loaded only if that evicts no other."""
        if self._turn.locked():
            return
        self._forget_failures_of_changed_files()
        if not self.serving and (snapshot := self._untried()):
            budget = self._loader.budget
            self._dormant |= not budget.has_room(snapshot.size) and budget.can_ever_hold(snapshot.size)
        if not self._dormant:
            await self._sync(patience=0)
            self._dormant |= not self.serving and any(one.lacked_room for one in self._failures.values())

    async def load(self, version: int | None) -> None:
        """Load it now, and try again whatever had failed. Raises if what is on disk can't take over."""
        if problem := self._problem():
            raise ConflictError(f"model {quote(self.name)} can't be loaded: {problem}")
        self.overrides.load(version)
        self._failures.clear()
        before = self.default
        await self._sync(self.listing.settings.timeout)
        released = self.overrides.preference(self.listing.released, self.listing.settings.version)
        number = next(iter(released), None) if version is None else version
        if number in self._failures and (version is not None or self.default is before):
            raise ConflictError(
                f"model {quote(self.name)} version {number} failed to load: {self._failures[number].reason}"
            )

    async def unload(self, version: int | None = None) -> None:
        """It stays unloaded until `load`."""
        self.overrides.unload(version, self.listing.released, self.listing.settings.version)
        await self._sync(self.listing.settings.timeout)

    async def adopt(self, version: int) -> None:
        """Take in a version that has arrived whole, under a number that a deleted one may have had."""
        self.overrides.forget(version)
        self.listing.settled.add(version)
        await self._sync(patience=0)
        if self._lacked_room(version):  # that switch has freed the version before
            await self._sync(patience=0)

    def is_busy(self) -> bool:
        return bool(self._waiters) or self._turn.locked()

    def idle_since(self) -> float | None:
        deployments = self.serving.values()
        # What is no longer on disk could not be loaded again.
        if self.is_busy() or any(one.leases or not self._on_disk(one) for one in deployments):
            return None
        return max((deployment.last_used for deployment in deployments), default=None)

    def evict(self) -> Awaitable[None]:
        logger.info("%s is evicted to make room", quote(self.name))
        self.events["evicted"] += 1
        self._dormant = True
        self.overrides.named.clear()
        return self._switch_to({})

    def _candidate(self, version: str | None) -> int | None:
        return next((one for one in self.listing.candidates if str(one) == (version or "").lstrip("0")), None)

    def _summon(self, version: str | None) -> bool:
        """Whether the version is a candidate, which is then wanted."""
        number = self._candidate(version)
        if number is not None and number not in self.overrides.named:
            self.overrides.named.add(number)
            self._waking = None  # a load that is under way doesn't know of it
        return number is not None

    async def _wake(self, version: str | None, timeout: float | None) -> None:
        settings = self.listing.settings
        if self._waiters >= settings.max_queue:
            raise OverloadedError(f"the model is loading, and its queue is full: max_queue is {settings.max_queue}")
        if self._waking is None or self._waking.done():
            self._waking = asyncio.create_task(self._sync(settings.timeout))
        self._waiters += 1
        try:
            _, unfinished = await asyncio.wait([self._waking], timeout=timeout)
        finally:
            self._waiters -= 1
        if unfinished:
            raise DeadlineExceededError(
                f"the model is still loading after the request's timeout of {timeout:g} seconds"
            )
        for number, failure in self._failures.items():
            if failure.lacked_room and (not self.serving or number == self._candidate(version)):
                raise OverloadedError(f"model {quote(self.name)} can't load: {failure.reason}")

    async def _sync(self, patience: float) -> None:
        """Load the wanted versions, switch to them, and only then free the others."""
        async with self._turn:
            self._forget_failures_of_changed_files()
            wanted = {} if self.overrides.unloaded else await self._load_wanted(self.listing, patience)
            if not wanted and not self.overrides.unloaded:
                return
            self._dormant = False
            freed = self._switch_to(wanted)
        await freed

    async def _load_wanted(self, listing: Listing, patience: float) -> dict[str, Deployment]:
        wanted: dict[str, Deployment] = {}
        self.overrides.named &= listing.candidates
        for number in self.overrides.preference(listing.released, listing.settings.version):
            if len(wanted) >= listing.settings.keep_versions and number not in self.overrides.added:
                continue
            if deployment := await self._best_of(listing, number, 0 if wanted else patience):
                wanted[deployment.version] = deployment
            elif number == listing.settings.version or (not wanted and not self.serving and self._lacked_room(number)):
                break
        for number in sorted(listing.candidates, reverse=True) if wanted else ():
            if not self.overrides.wants_candidate(number):
                continue
            # A candidate never waits for room, since that would hold up the loads that matter.
            if deployment := await self._best_of(listing, number, patience=0):
                wanted[deployment.version] = deployment
            elif self._lacked_room(number):
                self.overrides.forget(number)
        return {version: deployment for version, deployment in wanted.items() if deployment.state == "ready"}

    async def _best_of(self, listing: Listing, number: int, patience: float) -> Deployment | None:
        """A version as it is on disk if that loads, or else as it was when it last did."""
        snapshot, current = listing.versions[number], self.serving.get(str(number))
        failed = number in self._failures and not self._lacked_room(number)
        if (current and current.snapshot == snapshot) or failed or number not in listing.settled:
            return current
        if not self._loader.budget.has_room(snapshot.size):
            await self._free_idle_candidates(but=number)
        try:
            older = listing.versions.get(max((one for one in listing.released if one < number), default=-1))
            deployment = await self._loader.load(snapshot, self.default or older, patience)
        except Exception as error:
            expected = isinstance(error, ModelpoolError)
            if not self._lacked_room(number):  # which is tried again and again
                self.events["failed"] += 1
                logger.error("%s version %d failed: %s", quote(self.name), number, error, exc_info=not expected)
            reason = str(error) if expected else "an internal error; see the server's log"
            self._failures[number] = _Failure(snapshot, reason, isinstance(error, OverloadedError))
            return current
        self._failures.pop(number, None)
        self.events["loaded"] += 1
        logger.info("%s version %d is ready", quote(self.name), number)
        if deployment.warning:
            logger.warning("%s version %d has other inputs: %s", quote(self.name), number, deployment.warning)
        return deployment

    def _free_idle_candidates(self, but: int) -> Awaitable[None]:
        tried = self.overrides.named - {but}
        idle = {version for version, one in self.serving.items() if int(version) in tried and not one.leases}
        self.overrides.named -= set(map(int, idle))
        return self._switch_to({version: one for version, one in self.serving.items() if version not in idle})

    def _switch_to(self, wanted: dict[str, Deployment]) -> Awaitable[None]:
        retired = {deployment for deployment in self.serving.values() if deployment not in wanted.values()}
        self.serving, self.default = wanted, next(iter(wanted.values()), None)
        self._retiring |= retired

        async def free() -> None:
            await asyncio.gather(*map(self._loader.unload, retired))
            self._retiring -= retired

        return free()

    def _forget_failures_of_changed_files(self) -> None:
        versions = self.listing.versions
        self._failures = {number: one for number, one in self._failures.items() if versions.get(number) == one.snapshot}

    def _lacked_room(self, number: int) -> bool:
        return number in self._failures and self._failures[number].lacked_room

    def _on_disk(self, deployment: Deployment) -> bool:
        return self.listing.versions.get(deployment.snapshot.file.version) == deployment.snapshot

    def _problem(self) -> str | None:
        listing = self.listing
        if listing.problem is None and listing.settings.version not in (None, *listing.released):
            what = "is still a candidate" if listing.settings.version in listing.candidates else "isn't there"
            return f"its settings pin version {listing.settings.version}, which {what}"
        return listing.problem

    def _untried(self) -> Snapshot | None:
        order = self.overrides.preference(self.listing.released, self.listing.settings.version)
        allowed = order if self.listing.settings.version is None else order[:1]
        untried = (number for number in allowed if number not in self._failures or self._lacked_room(number))
        return next((self.listing.versions[number] for number in untried), None)

    def _row(self, snapshot: Snapshot, state: State, error: str | None = None) -> VersionStatus:
        engine = snapshot.options.engine or choose_engine(snapshot.file.path, None).name
        return VersionStatus(self.name, str(snapshot.file.version), state, engine, error, snapshot.file.is_candidate)
