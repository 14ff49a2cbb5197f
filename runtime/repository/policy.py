"""Which versions are wanted. Pure: no files and no loading."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass
class Overrides:
    """What an admin has asked for, on top of the settings file. It lasts until the server stops."""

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

    def wants_candidate(self, version: int) -> bool:
        """A candidate takes no memory until someone asks for it."""
        return version in (self.named | self.added) - self.withheld

    def preference(self, available: Collection[int], pinned: int | None) -> list[int]:
        """The order in which to try versions. The first that loads is the default.

        Under a pin that is the pinned one or nothing: another version never stands in for it.
        """
        newest_first = sorted(set(available) - self.withheld, reverse=True)
        if pinned is None:
            return newest_first
        return [pinned, *(version for version in newest_first if version != pinned)] if pinned in newest_first else []
