"""Lends a pipeline every model that it uses, all at once."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.pipeline.definition import Definition, read_definition
from modelpool.runtime.sources.manifest import Manifest

Wanted: TypeAlias = tuple[str, str | None]
"""A model's name and version, as a step gives them."""
Leases: TypeAlias = Mapping[Wanted, ServableHandle]

MAX_DEPTH = 8


class Lender(Protocol):
    name: str

    def loaded(self, version: str | None) -> ServableHandle | None: ...

    async def acquire(self, version: str | None, timeout: float | None = None) -> ServableHandle: ...

    def absence(self, version: str | None) -> str | None:
        """Why a request couldn't bring it into memory."""

    def manifest(self, version: str | None) -> Manifest | None:
        """Of the version that would answer."""


class Members:
    """Only the event loop's thread calls it. Whoever gets leases releases them."""

    def __init__(self, find: Callable[[str], Lender], room_for: Callable[[set[Lender]], float]) -> None:
        """`room_for` gives the most bytes that some models could ever have together."""
        self._find, self._room_for = find, room_for
        # Two pipelines that each held a part of what they need could wait for each other's room for ever.
        self._turn = asyncio.Lock()

    def loaded(self, wanted: Sequence[Wanted]) -> Leases | None:
        """None unless all are in memory. They are not leased yet."""
        found, waiting = {}, list(wanted)
        for one in waiting:
            if one not in found:
                if (servable := self._find(one[0]).loaded(one[1])) is None:
                    return None
                found[one] = servable
                waiting += servable.info.members
        return found

    def absence(self, wanted: Sequence[Wanted]) -> str | None:
        return next(filter(None, (self._find(name).absence(version) for name, version in wanted)), None)

    async def acquire(self, name: str, definition: Definition) -> Leases:
        """Leases the members, and theirs in turn, after loading those that are not in memory."""
        sizes: dict[Wanted, int | None] = {}
        self._survey([name], definition, sizes)
        total = sum(filter(None, sizes.values()))
        if total > (room := self._room_for({self._find(member) for member, _ in sizes})):
            raise LoadError(f"its members take {total} bytes together, over the budget's {room:.0f} (--memory-budget)")
        leases: dict[Wanted, ServableHandle] = {}
        try:
            # A pipeline takes no room, and needs the turn itself in order to load.
            await self._lease_each([one for one, size in sizes.items() if size is None], leases)
            async with self._turn:
                await self._lease_each([one for one, size in sizes.items() if size is not None], leases)
        except BaseException:
            release(leases)
            raise
        return leases

    async def _lease_each(self, wanted: list[Wanted], leases: dict[Wanted, ServableHandle]) -> None:
        for name, version in wanted:
            try:
                leases[name, version] = await self._find(name).acquire(version)
            except ModelpoolError as error:
                raise type(error)(f"step {quote(name)}: {error}") from None

    def _survey(self, outer: list[str], definition: Definition, sizes: dict[Wanted, int | None]) -> None:
        """A pipeline's size is None."""
        for step in definition.step:
            try:
                model = self._find(step.model)
            except ModelpoolError as error:
                raise LoadError(f"step {quote(step.name)}: {error}") from None
            if model.name in outer or len(outer) > MAX_DEPTH:
                what = "use each other" if model.name in outer else f"are nested over {MAX_DEPTH} deep"
                raise LoadError(f"step {quote(step.name)}: these pipelines {what}: {quote([*outer, model.name])}")
            if (wanted := (step.model, step.version)) not in sizes:
                manifest, loaded = model.manifest(step.version), model.loaded(step.version)
                if manifest and manifest.kind == "pipeline":
                    inner = getattr(loaded and loaded.servable, "definition", None) or read_definition(manifest.main)
                    self._survey([*outer, model.name], inner, sizes)
                    sizes[wanted] = None
                else:
                    sizes[wanted] = manifest.size if manifest else 0


def release(leases: Leases) -> None:
    for servable in leases.values():
        servable.release()
