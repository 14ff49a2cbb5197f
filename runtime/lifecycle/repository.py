"""Every served model, by name."""

import asyncio
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from time import monotonic

from modelpool.runtime.core.errors import (
    ConflictError,
    InvalidInputError,
    LoadError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    quote,
    unknown,
)
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.settings import PoolOptions
from modelpool.runtime.lifecycle.budget import MemoryBudget
from modelpool.runtime.lifecycle.failures import Failure
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.lifecycle.loader import LONGEST_TURN, Loader
from modelpool.runtime.lifecycle.model import ServedModel, VersionStatus
from modelpool.runtime.lifecycle.policy import AdminRequests
from modelpool.runtime.pipeline.members import Members
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.places import normal_name
from modelpool.runtime.sources.scanner import Listing, Scanner
from modelpool.runtime.sources.source import Source

_SECONDS_BETWEEN_LOOKS = 0.1
_GONE = Listing(problem="its files are gone, or can't be read")


class Repository:
    """Only the event loop's thread calls it, once it is made. Whoever calls `start` calls `close`."""

    def __init__(
        self,
        sources: Sequence[Source],
        defaults: PoolOptions,
        loader: Loader,
        budget: MemoryBudget,
        default_model: str | None,
    ) -> None:
        self.budget, self.sources, self.defaults = budget, sources, defaults
        self.models: dict[str, ServedModel] = {}
        self.started = False
        self._loader, loader.members = loader, Members(self.model, self._room_for)
        self._members_seen: object = None
        self._scanner = Scanner(sources, defaults)
        self.scanning = asyncio.Lock()
        self._requested: dict[str, AdminRequests] = {}
        """They outlive a model whose files vanish, in case they return."""
        self._hub_names = _hub_names(sources)
        self._default_model = default_model and normal_name(default_model)
        self._update(self._scanner.scan())
        if self._default_model and self.models and self._default_model not in self.models:
            raise LoadError(f"--default-model: {unknown('model', self._default_model, self.models)}")

    async def start(self, strict: bool) -> None:
        """Load every model that fits. If `strict`, raises as soon as one that was named directly won't load.

        Once another model is ready, it doesn't wait for one in a folder whose environment is being installed.
        """

        async def settle(model: ServedModel) -> None:
            await model.settle()
            if strict and model.listing.required and (status := model.status()[0]).state == "failed":
                raise LoadError(status.error)

        def holds_up_the_start(model: ServedModel) -> bool:
            return model.listing.required or not model.installing or not any(one.ready for one in self.models.values())

        settling: dict[asyncio.Task[None], ServedModel] = {}
        try:
            for model in sorted(self.models.values(), key=lambda model: not model.listing.required):
                settling[task := asyncio.create_task(settle(model))] = model
                await asyncio.wait([task], timeout=LONGEST_TURN)
                if any(task.done() and task.exception() for task in settling):
                    break
            while any(task.done() or holds_up_the_start(model) for task, model in settling.items()):
                ended, _ = await asyncio.wait(settling, timeout=_SECONDS_BETWEEN_LOOKS, return_when="FIRST_EXCEPTION")
                for task in ended:
                    del settling[task]
                await asyncio.gather(*ended)
        finally:
            for task in settling:
                task.cancel()
        self._members_seen, self.started = self._loads(), True

    async def load(self, name: str, version: str | None = None, even_if_held: bool = True) -> ServedModel:
        """Load a model as it is on disk now, without waiting to see whether its files are still changing."""
        await self.rescan()
        model = self.model(name)
        number = None if version is None else model.number_of(version)
        model.listing = replace(model.listing, settled=set(model.listing.versions), steady=True)
        if even_if_held:
            model.accepted |= {at: one for at, one in model.listing.versions.items() if number in (None, at)}
        await model.load(number)
        try:
            model.find_loaded(version)
        except (NotReadyError, NotFoundError) as error:
            raise ConflictError(str(error)) from None
        return model

    async def unload(self, name: str, version: str | None = None) -> ServedModel:
        model = self.model(name)
        await model.unload(None if version is None else model.number_of(version))
        return model

    async def try_out(self, stored: StoredVersion, seconds_for_room: float) -> ModelInfo:
        """Loads a version beside those that serve, as the next of its model, and frees it again."""
        self.budget.check_fits(stored.size)
        environment = await self._loader.installs.provide(stored)
        deadline = monotonic() + seconds_for_room
        try:
            await self.budget.reserve(stored.size, lambda: monotonic() < deadline)
        except OverloadedError:
            raise OverloadedError(f"the version can't be tried out: {Failure.for_room(stored).reason}") from None
        try:
            before = model.last_info if (model := self.models.get(stored.name)) else None
            await self._loader.unload(loaded := await self._loader.load(stored, before, (), environment))
        finally:
            self.budget.release(stored.size)
        return loaded.info

    async def adopt(self, name: str, version: int) -> None:
        """Take in a change to a version that this server has just made."""
        await self.rescan()
        await self.model(name).adopt(version)

    async def close(self) -> None:
        for model in self.models.values():
            if model.loading:  # its thread can't be stopped, but need not be waited for
                model.loading.cancel()
        await asyncio.gather(*(model.unload() for model in self.models.values()))
        self._loader.close()

    def model(self, name: str | None, tasks: Collection[str] = ()) -> ServedModel:
        """With no name, it is the only one that has one of the tasks, or else the default."""
        if name is None:
            able = (
                [one for one in self.models.values() if one.last_info and one.last_info.task in tasks] if tasks else []
            )
            name = able[0].name if len(able) == 1 else self._default_model or self._only_name()
        if model := self.models.get(name) or self.models.get(self._hub_names.get(name) or normal_name(name)):
            return model
        raise NotFoundError(unknown("model", name, self.models))

    def servables(self) -> list[LoadedVersion]:
        return [servable for model in self.models.values() for servable in model.servables()]

    def longest_timeout(self) -> float:
        timeouts = (
            model.default.limits.timeout if model.default else model.listing.settings.timeout
            for model in self.models.values()
        )
        return max(timeouts, default=self.defaults.timeout)

    def status(self) -> list[VersionStatus]:
        return [row for name in sorted(self.models) for row in self.models[name].status()]

    def check_ready(self, strict: bool) -> None:
        """Ready means that some model can answer, or has done and is only resting; `strict`, that none has failed."""
        if not self.started:
            raise NotReadyError("models are still loading")
        states = {model: model.status()[0].state for model in self.models.values()}
        failed = [model.name for model, state in states.items() if state == "failed" and not model.is_only_advice]
        if all(
            state == "failed" or (state == "loading" and not model.events["loaded"]) for model, state in states.items()
        ):
            raise NotReadyError("no model has loaded; see /models")
        if strict and failed:
            raise NotReadyError(f"these models failed to load: {quote(failed)}")
        if strict and (late := [model.name for model in states if model.installing and not model.events["loaded"]]):
            raise NotReadyError(f"these models are still installing: {quote(late)}")

    async def rescan(self) -> None:
        """Look at the sources again, and begin to act on what has changed."""
        async with self.scanning:
            changed = self._update(await asyncio.to_thread(self._scanner.scan))
        for model in changed:
            model.reconcile()
        self._retry_pipelines()

    def _retry_pipelines(self) -> None:
        """One that failed may have lacked only a member that has since arrived or changed."""
        seen = self._loads()
        for model in self.models.values() if seen != self._members_seen else ():
            if failed := [number for number, one in model.failures.items() if one.stored.manifest.kind == "pipeline"]:
                model.failures = {number: one for number, one in model.failures.items() if number not in failed}
                model.reconcile()
        self._members_seen = seen

    def _room_for(self, members: Collection[object]) -> float:
        """A model whose files have been broken since it loaded can't be evicted."""
        others = (model for model in self.models.values() if model not in members)
        return (self.budget.limit or math.inf) - sum(
            one.size for one in others if not one.can_be_reloaded() and one.failures
        )

    def _loads(self) -> list[tuple[str, int]]:
        return [(name, model.events["loaded"]) for name, model in self.models.items()]

    def _update(self, listings: dict[str, Listing]) -> list[ServedModel]:
        """Returns the models that have changed."""
        for name in sorted(listings.keys() - self.models.keys()):
            requested = self._requested.setdefault(name, AdminRequests())
            self.models[name] = model = ServedModel(name, _GONE, requested, self._loader, self.budget)
            self.budget.tenants.add(model)
        changed = [model for name, model in self.models.items() if model.listing is not listings.get(name, _GONE)]
        for model in changed:
            model.listing = listings.get(model.name, _GONE)
        # Storage fails more often than models are retired, so what is in memory keeps serving.
        for name in self.models.keys() - listings.keys():
            if not self.models[name].ready and not self.models[name].is_busy():
                self.budget.tenants.discard(self.models.pop(name))
                if self._requested[name] == AdminRequests():
                    del self._requested[name]
        return changed

    def _only_name(self) -> str:
        names = [name for name, model in self.models.items() if not model.is_only_advice] or [*self.models]
        if len(names) == 1:
            return names[0]
        if not self.models:
            raise NotReadyError("no model is being served; copy one into a served folder, or push one")
        raise InvalidInputError(f'several models are served, so "model" must name one of {quote(sorted(self.models))}')


def _hub_names(sources: Sequence[Source]) -> dict[str, str]:
    """The model that each `ORG/REPO` means: the only one from that repository, or else the one that is named for it."""
    counts = Counter(source.hub_name for source in sources)
    return {
        one.hub_name: one.name
        for one in sources
        if one.hub_name and one.name and (counts[one.hub_name] == 1 or one.hub_name.endswith(f"/{one.name}"))
    }
