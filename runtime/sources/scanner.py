"""Takes stock of the sources: each model's settings, its versions, and whether their files have stopped changing."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.settings import ModelSettings, PoolOptions, read_settings
from modelpool.runtime.sources.layout import StoredModel, StoredVersion, find_models
from modelpool.runtime.sources.source import Source

logger = logging.getLogger(__name__)


@dataclass
class Listing:
    """One model as it was on disk."""

    versions: dict[int, StoredVersion] = field(default_factory=dict)
    settled: set[int] = field(default_factory=set)
    """The versions whose files have not changed since the scan before."""
    steady: bool = True
    """False just after the settings have changed or a version has vanished, either of which may be half done."""
    settings: ModelSettings = field(default_factory=ModelSettings)
    problem: str | None = None
    warning: str | None = None
    is_whole: bool = False
    """Whether its store shows only versions that are complete."""
    required: bool = False
    """Whether it was named directly, so that the server can't start without it."""

    @property
    def candidates(self) -> set[int]:
        return {number for number, version in self.versions.items() if version.is_candidate}

    @property
    def released(self) -> set[int]:
        return self.versions.keys() - self.candidates


class Scanner:
    """Polls, because network mounts and swapped links send no events. `scan` blocks."""

    def __init__(self, sources: Sequence[Source], defaults: PoolOptions) -> None:
        self._sources = sources
        self.defaults = defaults
        self._previous: dict[str, Listing] | None = None

    def scan(self) -> dict[str, Listing]:
        """The first scan raises for a wrong source, setting or name, and takes every file as settled.

        A listing that has not changed is the same object as before.
        """
        found: defaultdict[str, list[StoredModel]] = defaultdict(list)
        for source in self._sources:
            try:
                if self._previous is not None:
                    source.store.refresh()
                for model in find_models(source):
                    found[model.name].append(model)
            except (OSError, LoadError) as error:
                if self._previous is None:
                    raise LoadError(f"{source.path}: {getattr(error, 'strerror', error)}") from error
        if self._previous is None:
            _mention_triton_configs(self._sources)
        earlier, now = self._previous or {}, {name: self._listing(name, models) for name, models in found.items()}
        self._previous = {name: earlier[name] if earlier.get(name) == now[name] else now[name] for name in now}
        return self._previous

    def _listing(self, name: str, models: list[StoredModel]) -> Listing:
        versions = [version for model in models for version in model.versions]
        listing = Listing(
            required=any(one.path == model.home for one in self._sources for model in models if not one.is_folder)
        )
        listing.warning = next((model.warning for model in models if model.warning), None)
        if listing.warning and listing.warning != (self._previous or {}).get(name, Listing()).warning:
            logger.warning("%s", listing.warning)
        listing.problem = self._clash(versions) if versions else listing.warning
        if listing.problem:
            return listing
        before = listing if self._previous is None else self._previous.get(name) or Listing()
        try:
            listing.settings = read_settings(versions[0].manifest.settings, self.defaults)
        except LoadError as error:
            listing.problem, listing.settings = str(error), before.settings
            if not before.versions:
                return listing
        for_loading = listing.settings.for_loading()
        listing.versions = {one.number: replace(one, settings=for_loading) for one in versions}
        earlier = {number: one.manifest for number, one in before.versions.items()}
        listing.settled = {one.number for one in versions if earlier.get(one.number) == one.manifest}
        # A candidate arrives whole, by a rename, and so does its promotion, which also ends its trial.
        promoted = before.candidates & listing.released
        listing.settled |= {one for one in promoted if listing.versions[one].manifest.size == earlier[one].size}
        listing.settled |= listing.candidates
        with_this_trial = before.settings.model_copy(update={"trial": listing.settings.trial})
        unchanged = with_this_trial == listing.settings and before.released <= listing.versions.keys()
        if any(one.store.is_whole and versions[0].home.is_relative_to(one.path) for one in self._sources):
            listing.settled, unchanged, listing.is_whole = set(listing.versions), True, True
        listing.steady = unchanged and listing.problem is None
        return listing

    def _clash(self, versions: list[StoredVersion]) -> str | None:
        for pair in combinations(versions, 2):
            if pair[0].home != pair[1].home or pair[0].number == pair[1].number:
                # Once serving, this text reaches clients, who have no need of the server's paths.
                is_first_scan = self._previous is None and pair[0].home != pair[1].home
                paths = (
                    one.manifest.main if is_first_scan else one.manifest.main.relative_to(one.home.parent)
                    for one in pair
                )
                problem = f"two models are named {quote(pair[0].name)}: {' and '.join(map(str, paths))}"
                if is_first_scan:
                    raise LoadError(problem)
                return problem
        return None


def _mention_triton_configs(sources: Sequence[Source]) -> None:
    patterns = ("config.pbtxt", "*/config.pbtxt")
    if names := sorted(file.parent.name for one in sources for pattern in patterns for file in one.path.glob(pattern)):
        logger.warning("config.pbtxt is not read, for %s; settings go in model.toml", quote(names))
