"""One model's versions in memory: performs what the policy decides."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

from modelpool.runtime.core.errors import ChangedLoadError, LoadError, ModelpoolError, OverloadedError, quote
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.lifecycle.budget import MemoryBudget
from modelpool.runtime.lifecycle.failures import Failure
from modelpool.runtime.lifecycle.installs import SupersededError
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.lifecycle.loader import Loader
from modelpool.runtime.lifecycle.policy import AdminRequests, Held, decide, wanted_versions
from modelpool.runtime.lifecycle.sessions import Sessions
from modelpool.runtime.lifecycle.succession import LastLoad, missing_abilities, missing_files
from modelpool.runtime.releases.changes import changes_between
from modelpool.runtime.releases.experiment import Experiment
from modelpool.runtime.releases.router import Router
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.places import NUMBERS
from modelpool.runtime.sources.scanner import Listing

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _LONGEST_WAIT_FOR_A_SCAN = 0.005, 5
_SECONDS_BETWEEN_LOOKS_AT_SESSIONS = 0.2
_MOST_CHANGED_LOADS = 3


class Versions:
    """Only the event loop's thread calls it. Call `reconcile` after changing `listing` or `requested`."""

    def __init__(
        self, name: str, listing: Listing, requested: AdminRequests, loader: Loader, budget: MemoryBudget
    ) -> None:
        self.name, self.listing, self.requested = name, listing, requested
        self.ready: dict[int, LoadedVersion] = {}
        self.default: LoadedVersion | None = None
        self.failures: dict[int, Failure] = {}
        self.signatures: dict[int, tuple[StoredVersion, ModelInfo | str]] = {}
        """What each version showed when it was last loaded, or why it couldn't be."""
        self.loading: asyncio.Task[None] | None = None
        self.unloading: dict[asyncio.Task[None], LoadedVersion] = {}
        self.sessions = Sessions(lambda: self.listing.settings)
        self.events: Counter[str] = Counter()
        self.resting = False
        self.waits_for_room = False
        self.experiment: Experiment | None = None
        self.router: Router | None = None
        """In front of the default, while there is an experiment."""
        self.last_info: ModelInfo | None = None
        """Of the version that last was the default."""
        self.accepted: dict[int, StoredVersion] = {}
        """What an admin has said to load as it is, even if it lacks something."""
        self._changed_loads = 0
        self._candidates: set[int] = set()
        self._last_loads: dict[int, LastLoad] = {}
        self._loader, self._budget = loader, budget
        self._default_number: int | None = None
        self._retries: dict[int, float] = {}
        """When each failure may be tried again, on the loop's clock."""
        self._waiting: dict[asyncio.Future[None], tuple[int | None, Callable[[], bool]]] = {}

    @property
    def size(self) -> int:
        return sum(one.stored.size for one in self.ready.values())

    @property
    def demands(self) -> int:
        return len(self._waiting)

    @property
    def installing(self) -> dict[int, str]:
        """The progress of each version whose environment is being installed."""
        return self._loader.installs.progress(self.name)

    def is_busy(self) -> bool:
        return bool(self._waiting or self.loading or self.unloading)

    def held(self) -> Held:
        now, busy = (
            asyncio.get_running_loop().time(),
            {number for number, _ in self._waiting.values() if number is not None},
        )
        return Held(
            ready={number: one.stored for number, one in self.ready.items()},
            default=self._default_number,
            failed={number for number in self.failures if now < self._retries[number]},
            in_use=busy | {number for number, one in self.ready.items() if one.leases},
            loading=self.loading is not None,
            unloading=any(not one.sessions for one in self.unloading.values()),
            demanded=bool(self._waiting),
            resting=self.resting,
            limit_bytes=self._budget.free + self._budget.used,
            free_bytes=self._budget.free,
            obtainable_bytes=self._budget.obtainable(self),
        )

    def reconcile(self) -> None:
        """Does what can be done at once, and begins the next load."""
        self._follow_the_files()
        while action := decide(self.listing, self.held(), self.requested):
            match action.verb, action.versions:
                case (("load" | "overdraw"), (number,)):
                    loading = self._load(self.listing.versions[number], self.size if action.verb == "overdraw" else 0)
                    self.resting, self.loading = False, asyncio.create_task(loading)
                case "switch", (number,):
                    if number < (self._default_number or 0):  # what it once differed from is two changes ago
                        self.ready[number].differences = None
                    self._default_number = number
                case "unload", numbers:
                    self._unload(numbers)
                case "refuse", (number,):
                    self._fail(Failure.for_room(self.listing.versions[number]))
                case _:
                    self.resting = True
        self.default = self.ready.get(-1 if self._default_number is None else self._default_number)
        if self.default:
            self.last_info = self.default.info
        self._follow_the_trial()
        for waiter, (_, is_over) in self._waiting.items():
            if not waiter.done() and is_over():
                waiter.set_result(None)

    async def demand(self, number: int | None, is_over: Callable[[], bool]) -> None:
        """Keeps the model in memory, or brings it there, until `is_over`. It stays until the caller next awaits."""
        while True:  # what woke it may have been undone before its turn came
            waiter = asyncio.get_running_loop().create_future()
            self._waiting[waiter] = number, is_over
            try:
                self.reconcile()
                await waiter
                if is_over():
                    return
            finally:
                del self._waiting[waiter]

    async def settle(self) -> None:
        """Reconciles, and waits until no load or unload is under way."""
        self.reconcile()
        while tasks := self.under_way():
            await asyncio.wait(tasks)

    def under_way(self) -> list[asyncio.Task[None]]:
        """The loads and unloads, but not that of a version which stays for its sessions, since they may last hours."""
        unloads = (task for task, one in self.unloading.items() if not one.sessions)
        return [task for task in (self.loading, *unloads) if task and not task.done()]

    def can_be_reloaded(self) -> bool:
        return all(self.listing.versions.get(number) == one.stored for number, one in self.ready.items())

    def idle_since(self) -> float | None:
        if self.is_busy() or not self.can_be_reloaded() or any(one.leases for one in self.ready.values()):
            return None
        return max((one.last_used for one in self.ready.values()), default=None)

    def evict(self) -> Awaitable[object]:
        logger.info("%s is evicted to make room", quote(self.name))
        self.events["evicted"] += 1
        self.resting = True
        self._unload(list(self.ready))
        self.reconcile()
        return asyncio.gather(*self.unloading)

    def _follow_the_trial(self) -> None:
        trial, experiment = self.listing.settings.trial, self.experiment
        if trial is None or not trial.share or trial.version == self._default_number:
            self.experiment = self.router = None
            return
        compared = trial.version, trial.mode, self._default_number
        if (
            experiment is None
            or (experiment.settings.version, experiment.settings.mode, experiment.default) != compared
        ):
            self.experiment = experiment = Experiment(self.name, trial, self._default_number)
        if not (self.router and self.router.default is self.default and self.router.experiment is experiment):
            self.router = Router(self.default, experiment, self._loader.scheduler) if self.default else None
        failure = self.failures.get(trial.version)
        experiment.settings, experiment.candidate = trial, self.ready.get(trial.version)
        experiment.load_error = (
            failure.reason if failure else None if trial.version in self.listing.versions else "it isn't there"
        )

    def _follow_the_files(self) -> None:
        versions, settings = self.listing.versions, self.listing.settings
        self.failures = {number: one for number, one in self.failures.items() if versions.get(number) == one.stored}
        if versions:
            self.requested.named &= self.listing.candidates
            self.signatures = {number: one for number, one in self.signatures.items() if number in versions}
            kept = {*versions, *self.ready, self._default_number}
            self._last_loads = {number: one for number, one in self._last_loads.items() if number in kept}
            self._candidates |= self.listing.candidates
            for loaded in self.ready.values():
                loaded.limits.timeout, loaded.limits.max_queue = settings.timeout, settings.max_queue

    def _baseline(self, stored: StoredVersion) -> tuple[LastLoad | None, bool]:
        """The load that a version must not be less than, and whether its owner is known to mean it to differ."""
        if self.accepted.get(stored.number) == stored:
            return None, True
        if own := self._last_loads.get(stored.number):
            return own, own.stored.is_candidate and not stored.is_candidate
        default = -1 if self._default_number is None else self._default_number
        # A copy of a pushed version has its marker too, but its number was never claimed here.
        was_pushed = stored.was_pushed and (
            self.listing.is_whole or (stored.home / NUMBERS / str(stored.number)).exists()
        )
        is_chosen = stored.number in (self.listing.settings.version, *self._candidates)
        return self._last_loads.get(default), was_pushed or is_chosen or stored.number < default

    async def _load(self, stored: StoredVersion, overdraft: int) -> None:
        number, reserved = stored.number, 0
        older = [self.listing.versions[one] for one in sorted(self.listing.released, reverse=True) if one < number]
        try:
            baseline, is_meant = self._baseline(stored)
            if baseline and (refusal := missing_files(stored, baseline, is_meant)):
                raise refusal
            self._budget.check_fits(stored.size)
            environment = await self._loader.installs.provide(stored, partial(self._is_superseded, stored))
            self.waits_for_room = True
            await self._budget.reserve(stored.size, lambda: bool(self._waiting) and not self.ready, overdraft)
            self.waits_for_room, reserved = False, stored.size
            loaded = await self._loader.load(stored, self.last_info, older, environment)
            if baseline and not is_meant and (refusal := missing_abilities(loaded.info, baseline)):
                await self._loader.unload(loaded)
                raise refusal
        except SupersededError:
            pass
        except OverloadedError:
            self.resting = not self.ready
            if self.ready:
                self._fail(Failure.for_room(stored))
        except ChangedLoadError as error:  # as when another server promotes it; its callers wait for the next scan
            self._budget.release(reserved)
            reserved = 0
            await self._follow_a_change(stored, error)
        except Exception as error:  # noqa: BLE001 - it becomes the version's state
            self._report(stored, error)
        else:
            self._take_in(loaded)
            reserved = 0
        finally:
            self._budget.release(reserved)
            self.loading, self.waits_for_room = None, False
        self.reconcile()

    def _is_superseded(self, stored: StoredVersion) -> bool:
        """Whether a version that is installing should make way, since a model loads one version at a time."""
        number, requested = stored.number, self.requested
        if requested.unloaded or number in requested.withheld or self.listing.versions.get(number) != stored:
            return True
        wanted = wanted_versions(self.listing, self.held(), requested)
        return next((one for one in wanted if one == number or one not in self.ready), number) != number

    async def _follow_a_change(self, stored: StoredVersion, error: LoadError) -> None:
        """Waits for the next scan. A handler that writes to its own folder would otherwise be loaded for ever."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_FOR_A_SCAN):
                while self.listing.versions.get(stored.number) == stored:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        self._changed_loads += 1
        if (now := self.listing.versions.get(stored.number)) == stored:
            self._report(stored, error)
        elif now and self._changed_loads >= _MOST_CHANGED_LOADS:
            names = [
                path.name for path, stamp in now.manifest.stamps.items() if stored.manifest.stamps.get(path) != stamp
            ]
            self._report(
                now, LoadError(f"{quote(names)} changed during each load; write such files outside its folder")
            )

    def _take_in(self, loaded: LoadedVersion) -> None:
        stored, number = loaded.stored, loaded.stored.number
        logger.info("%s version %d is ready", quote(self.name), number)
        changes = (
            changes_between(self.last_info, loaded.info)
            if self.last_info and number >= (self._default_number or 0)
            else []
        )
        if breaking := [change.text for change in changes if change.breaks]:
            loaded.differences = f"it differs from the version before: {'; '.join(breaking)}"
        if loaded.warning:
            logger.warning("%s version %d: %s", quote(self.name), number, loaded.warning)
        if replaced := self.ready.get(number):
            self._retire(replaced)
        self.ready[number], self.signatures[number] = loaded, (stored, loaded.info)
        self._last_loads[number] = LastLoad(stored, loaded.info)
        self.failures.pop(number, None)
        self._changed_loads = 0
        self.events["loaded"] += 1

    def _report(self, stored: StoredVersion, error: Exception) -> None:
        number, unexpected = stored.number, not isinstance(error, ModelpoolError)
        logger.error("%s version %d failed: %s", quote(self.name), number, error, exc_info=unexpected)
        self.events["failed"] += 1
        self._fail(Failure.of(stored, error, self.failures.get(number)))

    def _fail(self, failure: Failure) -> None:
        loop, number = asyncio.get_running_loop(), failure.stored.number
        self.failures[number], self._retries[number] = failure, loop.time() + failure.pause
        if failure.lacks_room and failure.stored.is_candidate:  # it would take room that it wasn't asked for
            self.requested.named.discard(number)
            self.requested.added.discard(number)
        elif failure.pause < float("inf"):
            loop.call_later(failure.pause + _SECONDS_BETWEEN_LOOKS, self.reconcile)

    def _unload(self, numbers: Collection[int]) -> None:
        for number in numbers:
            self._retire(self.ready.pop(number))
            self.requested.named.discard(number)

    def _retire(self, one: LoadedVersion) -> None:
        async def free() -> None:
            try:
                while one.leases:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS_AT_SESSIONS if one.sessions else _SECONDS_BETWEEN_LOOKS)
                await self._loader.unload(one)
            finally:
                self._budget.release(one.stored.size)
                del self.unloading[task]
            self.reconcile()

        task = asyncio.create_task(free())
        self.unloading[task] = one
