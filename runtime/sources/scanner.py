"""Takes stock of the sources: each model's settings, its versions, and whether their files have stopped changing."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from modelpool.runtime.core.errors import ConflictError, LoadError, quote
from modelpool.runtime.core.settings import ModelSettings, PoolOptions, read_settings
from modelpool.runtime.engines import companions, mlflow
from modelpool.runtime.sources.handler_code import own_modules
from modelpool.runtime.sources.in_use import is_in_use
from modelpool.runtime.sources.layout import model_files
from modelpool.runtime.sources.manifest import ModelFile
from modelpool.runtime.sources.places import CANDIDATES
from modelpool.runtime.sources.pretrained import descriptions_of
from modelpool.runtime.sources.source import Source
from modelpool.runtime.sources.stores import leaving_marker, remove

logger = logging.getLogger(__name__)

Stamp = tuple[int, int, int] | None
"""A file's size, time and inode, or None if it is missing."""


@dataclass(frozen=True)
class Snapshot:
    """One version as it was on disk. Equal snapshots load the same model."""

    file: ModelFile = field(compare=False)
    settings: ModelSettings
    stamps: tuple[Stamp, ...]
    size: int
    is_candidate: bool
    """Compared, so that a promoted version is loaded again from where its files now are."""

    def is_current(self) -> bool:
        return snapshot_of(self.file, self.settings) == self


@dataclass
class Listing:
    """One model as it was on disk."""

    versions: dict[int, Snapshot] = field(default_factory=dict)
    settled: set[int] = field(default_factory=set)
    """The versions whose files have not changed since the scan before."""
    steady: bool = True
    """False just after the settings have changed or a version has vanished, either of which may be half done."""
    settings: ModelSettings = field(default_factory=ModelSettings)
    problem: str | None = None
    warning: str | None = None
    is_exact: bool = True
    """False if none of its files is exactly in its place."""
    required: bool = False
    """Whether it was named directly, so that the server can't start without it."""

    @property
    def candidates(self) -> set[int]:
        return {number for number, snapshot in self.versions.items() if snapshot.is_candidate}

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
        files: defaultdict[str, list[ModelFile]] = defaultdict(list)
        for source in self._sources:
            try:
                if self._previous is not None:
                    source.store.refresh()
                for file in model_files(source):
                    if not _has_left(file):
                        files[file.name].append(file)
            except (OSError, LoadError) as error:
                if self._previous is None:
                    raise LoadError(f"{source.path}: {getattr(error, 'strerror', error)}") from error
        if self._previous is None:
            _mention_triton_configs(self._sources)
        earlier, now = self._previous or {}, {name: self._listing(name, found) for name, found in files.items()}
        self._previous = {name: earlier[name] if earlier.get(name) == now[name] else now[name] for name in now}
        return self._previous

    def _listing(self, name: str, files: list[ModelFile]) -> Listing:
        exact = [file for file in files if file.is_exact]
        listing = Listing(required=any(one.path == file.path for one in self._sources for file in exact[:1]))
        listing.is_exact, listing.warning = bool(exact), next((file.hint for file in files if file.hint), None)
        files = exact or [file for file in files if not file.hint and file.home == files[0].home]
        if listing.warning and listing.warning != (self._previous or {}).get(name, Listing()).warning:
            logger.warning("%s", listing.warning)
        if not files:
            listing.problem = listing.warning
            return listing
        if clash := _clash(files):
            # Once serving, this text reaches clients, who have no need of the server's paths.
            shown = [
                str(file.path if self._previous is None else file.path.relative_to(file.home.parent)) for file in clash
            ]
            listing.problem = f"two models are named {quote(name)}: {shown[0]} and {shown[1]}"
            if self._previous is None:
                raise LoadError(listing.problem)
            return listing
        before = listing if self._previous is None else self._previous.get(name) or Listing()
        try:
            listing.settings = read_settings(files[0].settings, self.defaults)
        except LoadError as error:
            listing.problem, listing.settings = str(error), before.settings
            if not before.versions:
                return listing
        for_loading = listing.settings.for_loading()
        listing.versions = {file.version: snapshot_of(file, for_loading) for file in files}
        earlier = {number: snapshot.stamps for number, snapshot in before.versions.items()}
        listing.settled = {number for number, now in listing.versions.items() if earlier.get(number) == now.stamps}
        # A candidate arrives whole, by a rename, and so does its promotion, which also ends its trial.
        promoted = before.candidates & listing.released
        listing.settled |= {one for one in promoted if _sizes(listing.versions[one]) == _sizes(before.versions[one])}
        listing.settled |= listing.candidates
        with_this_trial = before.settings.model_copy(update={"trial": listing.settings.trial})
        unchanged = with_this_trial == listing.settings and before.released <= listing.versions.keys()
        if any(one.store.is_whole and files[0].home.is_relative_to(one.path) for one in self._sources):
            listing.settled, unchanged = set(listing.versions), True
        listing.steady = unchanged and listing.problem is None
        return listing


def _sizes(snapshot: Snapshot) -> list[int | None]:
    return [stamp[0] if stamp else None for stamp in snapshot.stamps]


def _has_left(file: ModelFile) -> bool:
    """Whether a release has taken its folder away, and left it only for the handlers that were using it.

    Such a folder is removed here, once they have been unloaded. So is the candidate that it was promoted from.
    """
    folders = {file.folder, file.home / CANDIDATES / file.folder.name} if file.folder else set()
    left = [folder for folder in folders if os.path.exists(leaving_marker(folder))]  # noqa: PTH110 - it never raises
    for folder in left:
        with suppress(OSError, ConflictError):  # this server may not be one that can write
            if not is_in_use(folder):
                remove(folder)
    return file.folder in left


def _mention_triton_configs(sources: Sequence[Source]) -> None:
    patterns = ("config.pbtxt", "*/config.pbtxt")
    if names := sorted(file.parent.name for one in sources for pattern in patterns for file in one.path.glob(pattern)):
        logger.warning("config.pbtxt is not read, for %s; settings go in model.toml", quote(names))


def _clash(files: list[ModelFile]) -> tuple[ModelFile, ModelFile] | None:
    by_version: dict[int, ModelFile] = {}
    for file in files:
        if file.home != files[0].home:
            return files[0], file
        if (other := by_version.setdefault(file.version, file)) is not file:
            return other, file
    return None


def snapshot_of(file: ModelFile, settings: ModelSettings) -> Snapshot:
    main = _stamp(file.path)
    weights = (main, *map(_stamp, _companions(file.path, main)))
    size = sum(stamp[0] for stamp in weights if stamp and file.kind != "pipeline")
    others = (
        _stamp(path) if path else None
        for path in (file.example, *_descriptions(file.path), *(own_modules(file.handler) if file.handler else ()))
    )
    return Snapshot(file, settings, (*weights, *others), size, file.is_candidate)


def _stamp(path: Path) -> Stamp:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino
    return None


def _descriptions(path: Path) -> list[Path]:
    with suppress(OSError):
        return [path.with_name(mlflow.FILE), *descriptions_of(path)]
    return []


def _companions(path: Path, stamp: Stamp) -> list[Path]:
    with suppress(OSError):  # which may pass, so it is not remembered
        return _read_companions(path, stamp)
    return []


@lru_cache(maxsize=16384)
def _read_companions(path: Path, _stamp_as_key: Stamp) -> list[Path]:
    with suppress(LoadError):  # loading it will say why
        return companions(path)
    return []
