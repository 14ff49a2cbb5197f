"""One model's versions in memory: performs what the policy decides."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple

from modelpool.runtime.core.errors import ModelpoolError, OverloadedError, quote
from modelpool.runtime.core.servable import Servable, Trial
from modelpool.runtime.lifecycle.budget import MemoryBudget
from modelpool.runtime.lifecycle.failures import Failure
from modelpool.runtime.lifecycle.loader import Loader
from modelpool.runtime.lifecycle.policy import AdminRequests, Held, decide
from modelpool.runtime.lifecycle.succession import changed_inputs
from modelpool.runtime.releases.changes import Signature
from modelpool.runtime.releases.router import Experiment
from modelpool.runtime.sources.scanner import Listing, Snapshot

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.005


class Ready(NamedTuple):
    snapshot: Snapshot
    servable: Servable


class Versions:
    """Only the event loop's thread calls it. Call `reconcile` after changing `listing` or `requested`."""

    def __init__(
        self, name: str, listing: Listing, requested: AdminRequests, loader: Loader, budget: MemoryBudget
    ) -> None:
        self.name, self.listing, self.requested = name, listing, requested
        self.ready: dict[int, Ready] = {}
        self.default: Servable | None = None
        self.failures: dict[int, Failure] = {}
        self.signatures: dict[int, tuple[Snapshot, Signature | str]] = {}
        """What each version showed when it was last loaded, or why it couldn't be."""
        self.loading: asyncio.Task[None] | None = None
        self.unloading: dict[asyncio.Task[None], Snapshot] = {}
        self.events: Counter[str] = Counter()
        self.resting = False
        self.waits_for_room = False
        self.rollout: Experiment | None = None
        self._handler: tuple[str, ...] = ()
        self.task: str | None = None
        """That of the version that last served."""
        self._loader, self._budget = loader, budget
        self._default_number: int | None = None
        self.last_trial: Trial | None = None
        self._retries: dict[int, float] = {}
        """When each failure may be tried again, on the loop's clock."""
        self._waiting: dict[asyncio.Future[None], tuple[int | None, Callable[[], bool]]] = {}

    @property
    def size(self) -> int:
        return sum(one.snapshot.size for one in self.ready.values())

    @property
    def demands(self) -> int:
        return len(self._waiting)

    def is_busy(self) -> bool:
        return bool(self._waiting or self.loading or self.unloading)

    def held(self) -> Held:
        now, busy = (
            asyncio.get_running_loop().time(),
            {number for number, _ in self._waiting.values() if number is not None},
        )
        return Held(
            ready={number: one.snapshot for number, one in self.ready.items()},
            default=self._default_number,
            failed={number for number in self.failures if now < self._retries[number]},
            in_use=busy | {number for number, one in self.ready.items() if one.servable.leases},
            loading=self.loading is not None,
            unloading=bool(self.unloading),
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
                    self._default_number = number
                case "unload", numbers:
                    self._unload(numbers)
                case "refuse", (number,):
                    self._fail(Failure.for_room(self.listing.versions[number]))
                case _:
                    self.resting = True
        default = self.ready.get(-1 if self._default_number is None else self._default_number)
        self.default = default.servable if default else None
        if self.default:
            self.last_trial, self.task, self._handler = self.default.trial, self.default.task, self.default.handler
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
        while tasks := [task for task in (self.loading, *self.unloading) if task and not task.done()]:
            await asyncio.wait(tasks)

    def can_be_reloaded(self) -> bool:
        return all(self.listing.versions.get(number) == one.snapshot for number, one in self.ready.items())

    def idle_since(self) -> float | None:
        if self.is_busy() or not self.can_be_reloaded() or any(one.servable.leases for one in self.ready.values()):
            return None
        return max((one.servable.last_used for one in self.ready.values()), default=None)

    def evict(self) -> Awaitable[object]:
        logger.info("%s is evicted to make room", quote(self.name))
        self.events["evicted"] += 1
        self.resting = True
        self._unload(list(self.ready))
        self.reconcile()
        return asyncio.gather(*self.unloading)

    def _follow_the_trial(self) -> None:
        trial, rollout = self.listing.settings.trial, self.rollout
        if trial is None or not trial.share or trial.version == self._default_number:
            self.rollout = None
            return
        compared = trial.version, trial.mode, self._default_number
        if rollout is None or (rollout.settings.version, rollout.settings.mode, rollout.default) != compared:
            self.rollout = rollout = Experiment(self.name, trial, self._default_number)
        ready, failure = self.ready.get(trial.version), self.failures.get(trial.version)
        rollout.settings, rollout.candidate = trial, ready.servable if ready else None
        rollout.load_error = (
            failure.reason if failure else None if trial.version in self.listing.versions else "it isn't there"
        )

    def _follow_the_files(self) -> None:
        versions, settings = self.listing.versions, self.listing.settings
        self.failures = {number: one for number, one in self.failures.items() if versions.get(number) == one.snapshot}
        if versions:
            self.requested.named &= self.listing.candidates
            self.signatures = {number: one for number, one in self.signatures.items() if number in versions}
            for _, servable in self.ready.values():
                servable.set_limits(settings.timeout, settings.max_queue)

    async def _load(self, snapshot: Snapshot, overdraft: int) -> None:
        number, reserved = snapshot.file.version, 0
        older = [self.listing.versions[one] for one in sorted(self.listing.released, reverse=True) if one < number]
        try:
            self._budget.check_fits(snapshot.size)
            self.waits_for_room = True
            await self._budget.reserve(snapshot.size, lambda: bool(self._waiting) and not self.ready, overdraft)
            self.waits_for_room, reserved = False, snapshot.size
            servable = await self._loader.load(snapshot, self.last_trial, older)
        except OverloadedError:
            self.resting = not self.ready
            if self.ready:
                self._fail(Failure.for_room(snapshot))
        except Exception as error:  # noqa: BLE001 - it becomes the version's state
            self._report(snapshot, error)
        else:
            self._take_in(Ready(snapshot, servable))
            reserved = 0
        finally:
            self._budget.release(reserved)
            self.loading, self.waits_for_room = None, False
        self.reconcile()

    def _take_in(self, loaded: Ready) -> None:
        number, servable = loaded.snapshot.file.version, loaded.servable
        servable.name, servable.version = self.name, str(number)
        logger.info("%s version %d is ready", quote(self.name), number)
        if servable.warning:
            logger.warning("%s version %d: %s", quote(self.name), number, servable.warning)
        if self.last_trial and (changes := changed_inputs(servable.trial.method, self.last_trial.method)):
            servable.warning = changes
            logger.warning("%s version %d has other inputs: %s", quote(self.name), number, changes)
        if lost := {*self._handler, self.task} - {*servable.handler, servable.task, None}:
            servable.warning = f"it answers without {quote(sorted(map(str, lost)))}, which the version before had"
            logger.warning("%s version %d: %s", quote(self.name), number, servable.warning)
        if replaced := self.ready.get(number):
            self._retire(replaced)
        self.ready[number], self.signatures[number] = loaded, (loaded.snapshot, Signature.of(servable))
        self.failures.pop(number, None)
        self.events["loaded"] += 1

    def _report(self, snapshot: Snapshot, error: Exception) -> None:
        number, unexpected = snapshot.file.version, not isinstance(error, ModelpoolError)
        logger.error("%s version %d failed: %s", quote(self.name), number, error, exc_info=unexpected)
        self.events["failed"] += 1
        self._fail(Failure.of(snapshot, error, self.failures.get(number)))

    def _fail(self, failure: Failure) -> None:
        loop, number = asyncio.get_running_loop(), failure.snapshot.file.version
        self.failures[number], self._retries[number] = failure, loop.time() + failure.pause
        if failure.lacks_room and failure.snapshot.is_candidate:  # it would take room that it wasn't asked for
            self.requested.named.discard(number)
            self.requested.added.discard(number)
        elif failure.pause < float("inf"):
            loop.call_later(failure.pause + _SECONDS_BETWEEN_LOOKS, self.reconcile)

    def _unload(self, numbers: Collection[int]) -> None:
        for number in numbers:
            self._retire(self.ready.pop(number))
            self.requested.named.discard(number)

    def _retire(self, one: Ready) -> None:
        async def free() -> None:
            try:
                while one.servable.leases:
                    await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                await self._loader.unload(one.servable)
            finally:
                self._budget.release(one.snapshot.size)
                del self.unloading[task]
            self.reconcile()

        task = asyncio.create_task(free())
        self.unloading[task] = one.snapshot
