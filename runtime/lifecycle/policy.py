"""What to do next about one model's versions. Pure: no files, no loading and no clock.

A version is always in one of these states, and moves only along these arrows:

    unloaded -> loading -> ready -> unloading -> unloaded
                loading -> failed -> loading (when its files change, an admin asks, or a passing fault is retried)

A ready version whose files change loads again beside itself, and stays ready if that fails.
"""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.scanner import Listing

State: TypeAlias = Literal["loading", "ready", "unloading", "unloaded", "failed"]


@dataclass
class AdminRequests:
    """What an admin or a request has asked for, on top of the settings file. They last until the server stops."""

    unloaded: bool = False
    added: set[int] = field(default_factory=set)
    withheld: set[int] = field(default_factory=set)
    named: set[int] = field(default_factory=set)
    """Candidates that a request has asked for."""

    def load(self, version: int | None) -> None:
        self.unloaded = False
        if version is None:
            self.withheld.clear()
        else:
            self.added.add(version)
            self.withheld.discard(version)

    def unload(self, version: int | None, available: Collection[int], pinned: int | None) -> None:
        if version is not None:
            self.added.discard(version)
            self.withheld.add(version)
        if version is None or not self.preference(available, pinned):
            self.unloaded = True
            self.added.clear()
            self.named.clear()

    def forget(self, version: int) -> None:
        for asked in (self.added, self.withheld, self.named):
            asked.discard(version)

    def preference(self, available: Collection[int], pinned: int | None) -> list[int]:
        """The order in which to try versions. The first that loads is the default.

        Under a pin that is the pinned one or nothing: another version never stands in for it.
        """
        newest_first = sorted(set(available) - self.withheld, reverse=True)
        if pinned is None:
            return newest_first
        return [pinned, *(version for version in newest_first if version != pinned)] if pinned in newest_first else []


@dataclass(frozen=True)
class Held:
    """The model in memory."""

    ready: Mapping[int, StoredVersion]
    default: int | None
    """The version that answers or, if none is ready, that last did."""
    failed: Set[int]
    in_use: Set[int]
    loading: bool
    unloading: bool
    demanded: bool
    """Whether a request or an admin is waiting for it."""
    resting: bool
    """Whether it stays out of memory, for the budget's sake, until it is demanded."""
    limit_bytes: float
    free_bytes: float
    obtainable_bytes: float
    """The free bytes, and those of other models that could be evicted."""


class Action(NamedTuple):
    """`switch` makes a version the default, `refuse` notes that one has no room, and `rest` waits for a request.

    `overdraw` is a load that may pass the budget by the model's own bytes, until the version before is unloaded.
    """

    verb: Literal["load", "overdraw", "switch", "unload", "refuse", "rest"]
    versions: tuple[int, ...] = ()


def decide(disk: Listing, held: Held, requested: AdminRequests) -> Action | None:
    """The next step, or None if there is none until something changes. Loads come first, and unloads last."""
    if requested.unloaded:
        return Action("unload", tuple(held.ready)) if held.ready else None
    wanted = wanted_versions(disk, held, requested)
    released = [number for number, stored in held.ready.items() if not stored.is_candidate]
    best = next((number for number in (*wanted[:1], held.default, *released) if number in held.ready), held.default)
    if best is not None and best != held.default:
        return Action("switch", (best,))
    if held.loading or not wanted:
        return None
    if held.free_bytes < 0 and not held.unloading and (others := tuple(held.ready.keys() - {held.default})):
        return Action("unload", others)
    unwanted = tuple(number for number in held.ready if number not in (*wanted, held.default))
    for number in wanted:
        if _can_load(number, disk, held) and held.ready.get(number) != disk.versions[number]:
            return _towards_loading(number, number == wanted[0], unwanted, disk, held, requested)
    return Action("unload", unwanted) if unwanted else None


def wanted_versions(disk: Listing, held: Held, requested: AdminRequests) -> list[int]:
    """The default comes first. With none, what is in memory keeps serving: storage fails more often than models do."""
    wanted: list[int] = []
    for number in requested.preference(disk.released, disk.settings.version):
        if number in held.ready or _can_load(number, disk, held):
            if len(wanted) < disk.settings.keep_versions or number in requested.added:
                wanted.append(number)
        elif number == disk.settings.version:
            break
        elif number == held.default and not held.ready and number not in held.failed:
            return wanted  # its files are settling, and an older version must not answer in its place
    if not wanted and not held.ready and held.default in disk.released and _can_load(held.default, disk, held):
        return [held.default]  # it would still be serving, had it not been moved out to make room
    asked = (
        sorted(disk.candidates & (requested.named | requested.added) - requested.withheld, reverse=True)
        if wanted
        else []
    )
    if (
        wanted
        and (trial := disk.settings.trial)
        and trial.share
        and trial.version not in (*wanted, *asked, *requested.withheld)
    ):
        asked += [trial.version] if trial.version in disk.versions else []
    return wanted + [number for number in asked if number in held.ready or _can_load(number, disk, held)]


def _can_load(number: int, disk: Listing, held: Held) -> bool:
    whole = number in disk.settled and (disk.steady or not held.ready or number in disk.candidates)
    return whole and number not in held.failed


def _towards_loading(
    number: int, as_default: bool, unwanted: tuple[int, ...], disk: Listing, held: Held, requested: AdminRequests
) -> Action | None:
    size, load = disk.versions[number].size, Action("load", (number,))
    if size > held.limit_bytes:
        return load  # which fails at once, and says why
    if size > held.free_bytes and held.unloading:
        return None
    if not held.ready:
        if held.demanded or (size <= held.free_bytes and not held.resting):
            return load
        return None if held.resting else Action("rest")
    if size <= held.free_bytes:
        return load
    spare = {*unwanted, *(requested.named & held.ready.keys() - held.in_use - requested.added - {number, held.default})}
    if spare and size <= held.obtainable_bytes + sum(held.ready[one].size for one in spare):
        return Action("unload", tuple(spare))
    if size <= held.obtainable_bytes:
        return load
    if not as_default or size > held.obtainable_bytes + sum(stored.size for stored in held.ready.values()):
        return Action("refuse", (number,))
    # The default steps aside while requests wait, unless it couldn't come back if its successor failed.
    can_return = all(disk.versions.get(one) == stored for one, stored in held.ready.items() if one == held.default)
    return Action("unload", tuple(held.ready)) if can_return else Action("overdraw", (number,))
