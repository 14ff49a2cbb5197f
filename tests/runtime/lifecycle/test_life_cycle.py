"""The policy, the versions that it steers and the memory budget, on a fake clock and a fake loader."""

import asyncio
import random
import selectors
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from modelpool.runtime import ConflictError, DeadlineExceededError, LoadError, MethodSpec, OverloadedError
from modelpool.runtime.core.errors import TemporaryLoadError
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, ServableHandle
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.lifecycle import budget
from modelpool.runtime.lifecycle.budget import MemoryBudget
from modelpool.runtime.lifecycle.installs import Installs
from modelpool.runtime.lifecycle.model import ServedModel
from modelpool.runtime.lifecycle.policy import AdminRequests
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.scanner import Listing

LOAD_SECONDS = 1


@pytest.fixture(autouse=True)
def _fewer_looks(monkeypatch):
    monkeypatch.setattr(budget, "_SECONDS_BETWEEN_LOOKS", 0.2)


class FakeClockLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, the clock jumps."""

    now = 0.0

    def __init__(self):
        selector = selectors.DefaultSelector()
        selector.select = lambda seconds: setattr(self, "now", self.now + seconds) or []
        super().__init__(selector)

    def time(self):
        return self.now


def play(scene):
    with asyncio.Runner(loop_factory=FakeClockLoop) as runner:
        return runner.run(scene)


def stamp_of(stored):
    return stored.manifest.stamps[stored.manifest.main]


class FakeVersion(ServableHandle):
    warning, closed = None, False

    def __init__(self, stored):
        method = MethodSpec("forward", (), ())
        servable = SimpleNamespace(info=ModelInfo("fake", {"forward": method}, method, method))
        super().__init__(stored.name, str(stored.number), servable, Limits(60, 1024))
        self.stored = stored

    def problem(self):
        return None


class World:
    """Models whose versions each take one byte of the budget. It is also their loader."""

    def __init__(self, limit, names="a"):
        self.budget, self.broken, self.faults, self.attempts = MemoryBudget(limit), set(), 0, []
        self.stamps, self.in_memory, self.installs = count(), 0, Installs(LoadOptions())
        self.models = {name: ServedModel(name, Listing(), AdminRequests(), self, self.budget) for name in names}
        self.budget.tenants.update(self.models.values())
        for name in names:
            self.publish(name, 1, settle=True)

    async def load(self, stored, *_):
        self.attempts.append(asyncio.get_running_loop().time())
        await asyncio.sleep(LOAD_SECONDS)
        if self.faults:
            self.faults -= 1
            raise TemporaryLoadError("Too many open files")
        if stamp_of(stored) in self.broken:
            raise LoadError("it is corrupt")
        self.in_memory += 1
        assert self.in_memory <= (self.budget.limit or 99) + 1  # beside a version that could not be loaded again
        return FakeVersion(stored)

    async def unload(self, servable):
        assert not servable.leases
        servable.closed, self.in_memory = True, self.in_memory - 1

    def change(self, name, **changes):
        self.models[name].listing = replace(self.models[name].listing, **changes)
        self.models[name].reconcile()

    def publish(self, name, number, good=True, settle=False, size=1):
        listing, path = self.models[name].listing, Path("model.onnx")
        manifest = Manifest("model", path, stamps={path: (size, next(self.stamps))})
        stored = StoredVersion(name, number, manifest, path)
        if not good:
            self.broken.add(stamp_of(stored))
        settled = listing.settled | {number} if settle else listing.settled - {number}
        self.change(name, versions=listing.versions | {number: stored}, settled=settled)

    def delete(self, name, number):
        listing = self.models[name].listing
        versions = {one: stored for one, stored in listing.versions.items() if one != number}
        self.change(name, versions=versions, settled=listing.settled - {number}, steady=False)

    def pin(self, name, number):
        self.change(name, settings=ModelSettings(version=number), steady=False)

    def poll(self):
        for name, model in self.models.items():
            self.change(name, settled=set(model.listing.versions), steady=True)

    def best_version(self, name):
        """What ought to answer, worked out apart from the policy."""
        model = self.models[name]
        good = [number for number, stored in model.listing.versions.items() if stamp_of(stored) not in self.broken]
        allowed = [number for number in good if number not in model.requested.withheld and not model.requested.unloaded]
        return max((number for number in allowed if model.listing.settings.version in (None, number)), default=None)

    def kept_from_disk(self, name):
        model = self.models[name]
        return {number for number, one in model.ready.items() if model.listing.versions.get(number) != one.stored}

    async def ask(self, name, seconds=0.1, timeout=None):
        servable = await self.models[name].acquire(None, timeout)
        try:
            await asyncio.sleep(seconds)
            assert not servable.closed
            return int(servable.version)
        finally:
            servable.release()


@pytest.mark.parametrize("seed", range(60))
def test_a_model_that_has_a_good_version_always_answers(seed):
    choices = random.Random(seed)

    async def act(world, name):
        model, numbers = world.models[name], list(world.models[name].listing.versions)
        with suppress(ConflictError):
            match choices.choice(["publish", "publish", "overwrite", "delete", "pin", "withhold", "unload", "load"]):
                case "publish":
                    world.publish(name, max([*numbers, *model.ready], default=0) + 1, good=choices.random() < 0.6)
                case "overwrite" if numbers:
                    world.publish(name, choices.choice(numbers), good=choices.random() < 0.6)
                case "delete" if len(numbers) > 1:
                    world.delete(name, choices.choice(numbers))
                case "pin":
                    world.pin(name, choices.choice([None, *numbers]))
                case "withhold" if numbers:
                    await model.unload(choices.choice(numbers))
                case "unload" if choices.random() < 0.3:
                    await model.unload()
                case _:
                    await model.load(None)

    async def scene():
        world = World(choices.choice([None, 1, 2, 3]), "ab")
        for _ in range(30):
            name = choices.choice("ab")
            order = asyncio.create_task(act(world, name))
            await asyncio.sleep(0)
            asking = []
            for moment in range(4):
                asking += [asyncio.create_task(world.ask(one)) for one in "ab" if world.best_version(one)]
                await asyncio.sleep(choices.choice([0, 0.3, 1.1]))
                if moment == 1:
                    world.poll()
            for outcome in await asyncio.gather(*asking, return_exceptions=True):
                # A copy that is no longer on disk can't be evicted, and so can shut the other model out.
                shut_out = isinstance(outcome, OverloadedError) and any(map(world.kept_from_disk, "ab"))
                assert isinstance(outcome, int) or shut_out, outcome
            await order
            for model in world.models.values():
                await model.settle()
            assert world.budget.free >= 0
            if (best := world.best_version(name)) and not world.budget.limit:
                assert await world.ask(name) in {best, *world.kept_from_disk(name)}
        for model in world.models.values():
            await model.unload()
        assert (world.budget.used, world.in_memory) == (0, 0)

    play(scene())


def test_a_corrupt_version_that_displaced_a_good_one_gives_way_again():
    async def scene():
        world = World(limit=1)
        assert await world.ask("a") == 1
        world.publish("a", 2, good=False, settle=True)
        assert await world.ask("a") == 1
        world.pin("a", 2)
        world.poll()
        assert await world.ask("a") == 1
        assert [(row.version, row.state) for row in world.models["a"].status()] == [("1", "ready"), ("2", "failed")]

    play(scene())


def test_a_version_that_could_not_come_back_is_not_unloaded_first():
    async def scene():
        world = World(limit=1)
        world.publish("a", 2, settle=True)
        await asyncio.sleep(10)
        world.publish("a", 1, good=False)
        world.delete("a", 2)
        world.poll()
        await asyncio.sleep(10)
        assert await world.ask("a") == 2
        world.publish("a", 1, settle=True)
        await asyncio.sleep(10)
        assert (await world.ask("a"), world.budget.used) == (1, 1)

    play(scene())


def test_an_evicted_model_waits_for_its_own_version_to_settle():
    async def scene():
        world = World(limit=1, names="ab")
        world.publish("a", 2, settle=True)
        await asyncio.sleep(10)
        assert [await world.ask(name) for name in "ab"] == [2, 1]
        world.publish("a", 2)
        asyncio.get_running_loop().call_later(5, world.poll)
        assert await world.ask("a") == 2

    play(scene())


def test_a_kept_version_that_has_no_room_displaces_none():
    async def scene():
        world = World(limit=10)
        world.change("a", settings=ModelSettings(keep_versions=2))
        for number in (2, 3):
            world.publish("a", number, settle=True, size=6)
        await asyncio.sleep(20)
        before = len(world.attempts)
        await asyncio.sleep(20)
        assert (sorted(world.models["a"].ready), len(world.attempts)) == ([1, 3], before)

    play(scene())


def test_a_passing_fault_is_retried_with_back_off_and_a_corrupt_file_is_not():
    async def scene():
        world = World(limit=None)
        world.faults = 4
        await asyncio.sleep(100)
        pauses = [
            after - before - LOAD_SECONDS for before, after in zip(world.attempts, world.attempts[1:], strict=False)
        ]
        assert pauses == pytest.approx([0.5, 1, 2, 4], abs=0.1)
        world.publish("a", 2, good=False, settle=True)
        await asyncio.sleep(1000)
        assert (len(world.attempts), await world.ask("a")) == (6, 1)

    play(scene())


def test_the_budget_evicts_the_least_recently_used_and_never_one_in_use():
    async def scene():
        world = World(limit=2, names="abc")
        await asyncio.sleep(10)
        for name in "bac":
            await world.ask(name)
        assert [name for name, model in world.models.items() if model.ready] == ["a", "c"]
        busy = [asyncio.create_task(world.ask(name, seconds=5)) for name in "ac"]
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError, match="--memory-budget"):
            await world.ask("b", timeout=2)
        assert await asyncio.gather(world.ask("b"), *busy) == [1, 1, 1]
        resting = next(name for name, model in world.models.items() if not model.ready)
        with pytest.raises(DeadlineExceededError, match="still loading"):
            await world.ask(resting, timeout=LOAD_SECONDS / 2)

    play(scene())
