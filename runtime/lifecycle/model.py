"""One served name: lends out its versions, takes an admin's orders, and says how things stand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from modelpool.runtime.core.errors import (
    ConflictError,
    DeadlineExceededError,
    ModelpoolError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    quote,
    unknown,
)
from modelpool.runtime.engines import choose_engine
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.lifecycle.policy import State, wanted_versions
from modelpool.runtime.lifecycle.versions import Versions
from modelpool.runtime.releases.router import Router
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.manifest import Manifest


@dataclass(frozen=True)
class VersionStatus:
    name: str
    version: str | None
    state: State
    engine: str | None
    error: str | None = None
    candidate: bool = False
    warning: str | None = None
    progress: str | None = None


class ServedModel(Versions):
    """Versions are named here as requests name them: by text, or by None for the default."""

    @property
    def is_only_advice(self) -> bool:
        """Whether it is listed only to say where a stray file belongs."""
        return bool(self.listing.warning) and not self.listing.versions and not self.ready

    def loaded(self, version: str | None) -> LoadedVersion | None:
        """Lease the result before the next `await`."""
        if version is None:
            return self.default
        return self.ready.get(_number(version))

    def router_for(self, asked: str | None, version: LoadedVersion) -> Router | None:
        """A request that names its version takes no part in a trial."""
        return self.router if self.router and asked is None and self.router.default is version else None

    def number_of(self, version: str) -> int:
        if version not in (known := [*map(str, self.listing.versions), *map(str, self.ready)]):
            raise NotFoundError(f"model {quote(self.name)}: {unknown('version', version, known)}")
        return int(version)

    def manifest(self, version: str | None) -> Manifest | None:
        """Of the version that would answer."""
        if loaded := self.loaded(version):
            return loaded.stored.manifest
        stored = self._upcoming() if version is None else self.listing.versions.get(_number(version))
        return stored.manifest if stored else None

    def servables(self) -> list[LoadedVersion]:
        """The default comes first."""
        newest_first = (self.ready[number] for number in sorted(self.ready, reverse=True))
        return sorted(newest_first, key=lambda servable: servable is not self.default)

    def released_versions(self) -> list[str]:
        """Those in memory, without the candidates."""
        return [str(number) for number in sorted(self.ready.keys() - self.listing.candidates)]

    async def acquire(self, version: str | None, timeout: float | None = None) -> LoadedVersion:
        """Waits for the version if it is on its way, or can be brought back. The caller releases the lease."""
        number, settings = None if version is None else _number(version), self.listing.settings
        if self.loaded(version) is None and not self.requested.unloaded:
            if self.demands >= settings.max_queue:
                raise OverloadedError(f"the model is loading, and its queue is full: max_queue is {settings.max_queue}")
            if number in self.listing.candidates:
                self.requested.named.add(number)
                if (failure := self.failures.get(number)) and failure.lacks_room:
                    del self.failures[number]
            seconds = min(timeout or settings.timeout, settings.timeout)
            try:
                async with asyncio.timeout(seconds):
                    await self.demand(number, lambda: bool(self.loaded(version)) or not self._is_coming(number))
            except TimeoutError:
                raise self._lateness(seconds) from None
        return self.find_loaded(version).lease()

    @asynccontextmanager
    async def lend(self, version: str | None) -> AsyncIterator[LoadedVersion]:
        servable = await self.acquire(version)
        try:
            yield servable
        finally:
            servable.release()

    def find_loaded(self, version: str | None) -> LoadedVersion:
        if servable := self.loaded(version):
            return servable
        rows = self.status()
        own = [row for row in rows if version is None or row.version == str(_number(version))]
        if version is not None and not own and (self.default or self._is_coming(None)):
            known = [one.version for one in self.servables()] or [row.version or "" for row in rows[:1]]
            raise NotFoundError(f"model {quote(self.name)}: {unknown('version', version, known)}")
        if version is not None and (failure := self.failures.get(_number(version))) and failure.lacks_room:
            raise OverloadedError(f"model {quote(self.name)} can't load: {failure.reason}")
        row = (own or rows)[0]
        why = f"failed to load: {row.error}" if row.state == "failed" else f"is {row.state}"
        raise NotReadyError(f"model {quote(self.name)} {why}")

    def check_ready(self, version: str | None) -> None:
        """A version that a request would bring into memory counts as ready, unless this is the model's first load."""
        number = None if version is None else _number(version)
        if self.default and number in self.listing.candidates - self.failures.keys() - self.requested.withheld:
            return
        if not ((self.resting or self.events["loaded"]) and self._is_coming(number)):
            self.find_loaded(version)
        if (servable := self.loaded(version)) and (problem := servable.problem()):
            raise NotReadyError(f"model {quote(self.name)} can't answer: {problem}")

    def absence(self, version: str | None) -> str | None:
        """Why a request couldn't get the version, even by waiting."""
        try:
            if self.loaded(version) or not self._is_coming(None if version is None else _number(version)):
                self.check_ready(version)
        except ModelpoolError as error:
            return str(error)
        return None

    def trial_state(self) -> str:
        assert self.experiment is not None
        number = self.experiment.settings.version
        if self.experiment.candidate and self.default:
            return "running"
        if self.experiment.load_error:
            return "failed"
        return "loading" if self.loading and self._is_coming(number) else "unloaded"

    async def load(self, version: int | None) -> None:
        """Load it now, and try again whatever had failed. Raises if what is on disk can't take over."""
        if problem := self._problem():
            raise ConflictError(f"model {quote(self.name)} can't be loaded: {problem}")
        self.requested.load(version)
        self.failures.clear()
        before = self.default
        await self._carry_out()
        released = self.requested.preference(self.listing.released, self.listing.settings.version)
        number = next(iter(released), None) if version is None else version
        if number is not None and number in self.failures and (version is not None or self.default is before):
            reason = self.failures[number].reason
            raise ConflictError(f"model {quote(self.name)} version {number} failed to load: {reason}")

    async def unload(self, version: int | None = None) -> None:
        """It stays unloaded until `load`. Its sessions end."""
        self.requested.unload(version, self.listing.released, self.listing.settings.version)
        if self.requested.unloaded:
            self.sessions.close()
        await (self.settle() if self.requested.unloaded else self._carry_out())
        if version in self.ready:
            self.requested.withheld.discard(version)
            raise ConflictError(f"version {version} of model {quote(self.name)} keeps serving, since no other loads")
        self.sessions.close(version)
        await self.settle()

    async def adopt(self, version: int) -> None:
        """Take in a version that has arrived whole, or has left."""
        self.requested.forget(version)
        settled = self.listing.settled | ({version} & self.listing.versions.keys())
        self.listing = replace(self.listing, settled=settled, steady=self.listing.problem is None)
        await self.settle()

    def status(self) -> list[VersionStatus]:
        """The served versions, the default first, then any on their way in or out, then failures, then candidates."""
        problem, candidates = self._problem(), self.listing.candidates
        rows = [
            VersionStatus(
                self.name,
                one.version,
                "failed" if (own_problem := one.problem()) else "ready",
                one.info.engine,
                own_problem or problem,
                int(one.version) in candidates,
                one.warning or self.listing.warning,
            )
            for one in self.servables()
        ]
        if not rows and problem and not self._is_coming(None):
            return [VersionStatus(self.name, None, "failed", None, problem)]
        if not rows and (upcoming := self._upcoming()):
            idle = self.requested.unloaded or self.resting or self.waits_for_room
            if not idle or not self.unloading:
                rows.append(self._row(upcoming, "unloaded" if idle else "loading", problem))
        for number, progress in self.installing.items():
            if stored := self.listing.versions.get(number):
                rows = [row for row in rows if (row.version, row.state) != (str(number), "loading")]
                rows.append(replace(self._row(stored, "loading"), progress=progress))
        rows += [self._row(one.stored, "unloading") for one in self.unloading.values()]
        rows += [self._row(one.stored, "failed", one.reason) for _, one in sorted(self.failures.items(), reverse=True)]
        waiting = sorted(candidates - {int(row.version) for row in rows if row.version}, reverse=True)
        rows = rows or [VersionStatus(self.name, None, "unloaded", None)]
        return rows + [self._row(self.listing.versions[number], "unloaded") for number in waiting]

    async def _carry_out(self) -> None:
        """An admin's order evicts other models, and waits for room, as a request does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self.listing.settings.timeout):
                await self.demand(
                    None, lambda: not (self.loading or any(not one.sessions for one in self.unloading.values()))
                )
        await self.settle()

    def _is_coming(self, number: int | None) -> bool:
        wanted = [] if self.requested.unloaded else wanted_versions(self.listing, self.held(), self.requested)
        if number is not None:
            return number in wanted
        return bool(wanted or (not self.requested.unloaded and self._upcoming()))  # whose files have yet to settle

    def _upcoming(self) -> StoredVersion | None:
        """The version that would answer next."""
        listing = self.listing
        order = self.requested.preference(listing.released, listing.settings.version)[
            : 1 if listing.settings.version is not None else None
        ]
        numbers = (*wanted_versions(listing, self.held(), self.requested)[:1], *order)
        return next((listing.versions[number] for number in numbers if number not in self.failures), None)

    def _lateness(self, seconds: float) -> ModelpoolError:
        if self.waits_for_room:
            return OverloadedError(
                f"model {quote(self.name)} can't load: models in use leave no room (--memory-budget)"
            )
        doing = "installing its environment" if self.installing else "loading"
        return DeadlineExceededError(f"the model is still {doing} after the timeout of {seconds:g} seconds")

    def _problem(self) -> str | None:
        listing = self.listing
        if listing.problem is None and listing.settings.version not in (None, *listing.released):
            what = "is still a candidate" if listing.settings.version in listing.candidates else "isn't there"
            return f"its settings pin version {listing.settings.version}, which {what}"
        return listing.problem

    def _row(self, stored: StoredVersion, state: State, error: str | None = None) -> VersionStatus:
        kind = stored.manifest.kind
        engine = stored.settings.engine or choose_engine(stored.manifest.main, None).name if kind == "model" else kind
        return VersionStatus(self.name, str(stored.number), state, engine, error, stored.is_candidate)


def _number(version: str) -> int:
    """-1 for text that names no version."""
    return int(version) if version.isascii() and version.isdecimal() and len(version) < 300 else -1
