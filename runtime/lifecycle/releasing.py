"""What a model's owner does to its versions. Every change is made in the source, so it lasts, and replicas follow."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from modelpool.runtime.core.errors import (
    ConflictError,
    InvalidInputError,
    LoadError,
    ModelpoolError,
    OverloadedError,
    quote,
)
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.settings import ExperimentSettings, read_settings
from modelpool.runtime.lifecycle.model import ServedModel
from modelpool.runtime.lifecycle.repository import Repository
from modelpool.runtime.releases.changes import Change, changes_between
from modelpool.runtime.sources.layout import StoredVersion, could_name_a_model
from modelpool.runtime.sources.manifest import read_version
from modelpool.runtime.sources.places import SETTINGS, WITHDRAWN, normal_name
from modelpool.runtime.sources.pretrained import needs_export
from modelpool.runtime.sources.settings_file import written_in
from modelpool.runtime.sources.source import Source
from modelpool.runtime.sources.stores import Store, draft, writing

Result = TypeVar("Result")
_REMEDY = "serve a writable folder or bucket that holds it as NAME/VERSION/model.*"


@dataclass(frozen=True)
class Push:
    """A version on its way in. Whoever asked for it fills `folder`, and may use `scratch`."""

    name: str
    home: Path
    store: Store
    folder: Path
    scratch: Path


class Releases:
    """Only the event loop's thread calls it."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._turn, self._looking = asyncio.Lock(), asyncio.Lock()

    @asynccontextmanager
    async def pushing(self, name: str) -> AsyncIterator[Push]:
        await self._repository.rescan()
        name, home, store = self.place_for(normal_name(name))
        with draft(home if home.is_dir() else home.parent) as scratch:
            (folder := scratch / "version").mkdir()
            yield Push(name, home, store, folder, scratch)

    async def finish(self, push: Push) -> tuple[ServedModel, int]:
        """Tries the version out, and only then puts it in place."""
        repository, own = self._repository, push.folder / SETTINGS
        try:
            _drop_shared_settings(own, push.home)
            manifest = await asyncio.to_thread(read_version, push.folder, push.home)
            if manifest is None or needs_export(manifest.main):
                remedy = "; run `modelpool export` first" if manifest else ""
                raise LoadError(f"it has no model.onnx, or other model.* in a served format, at its top{remedy}")
            settings = read_settings(own if own.exists() else manifest.settings, repository.defaults)
            uploaded = StoredVersion(push.name, 0, manifest, push.home, push.folder, settings.for_loading())
            signature = await repository.try_out(uploaded, settings.timeout)
            async with self._turn:
                await repository.rescan()
                _drop_shared_settings(own, push.home)  # another push may have made the model meanwhile
                is_new = not (push.name in repository.models and repository.models[push.name].listing.released)
                version = await self.add(push.name, push.folder, push.home, as_candidate=not is_new)
        except LoadError as error:
            raise ConflictError(f"the pushed version can't be served: {error}") from error
        model = repository.model(push.name)
        if (stored := model.listing.versions.get(version)) and stored.settings == uploaded.settings:
            model.signatures[version] = stored, signature
        return model, version

    async def changes(self, model: ServedModel, version: int, is_an_order: bool = False) -> list[Change]:
        """From the default. An admin's order waits for room to load the version, and tries a failed one again."""
        new = await self._signature(model, version, is_an_order)
        if isinstance(new, str):
            raise LoadError(f"it can't load: {new}")
        default = model.default.version if model.default else model.status()[0].version
        old = await self._signature(model, int(default), is_an_order) if default else None
        return changes_between(old, new) if isinstance(old, ModelInfo) else []

    async def withdrawn(self, model: ServedModel) -> list[int]:
        with suppress(StopIteration):  # it has no folder of its own
            home = next(iter(model.listing.versions.values())).home
            return await asyncio.to_thread(self._source_of(home).store.withdrawn, home)
        return []

    async def add(self, name: str, folder: Path, home: Path, as_candidate: bool = True) -> int:
        with writing():
            version = await asyncio.to_thread(self._source_of(home).store.add, folder, home, as_candidate)
        await self._repository.adopt(name, version)
        return version

    async def set_trial(
        self, name: str, version: str, mode: str, share: float, force: bool = False, expected: str | None = None
    ) -> ServedModel:
        async with self._turn:
            model, stored = await self._find(name, version)
            _check_default(model, model.status()[0].version, expected)
            if share and model.default and model.default.version == str(stored.number):
                raise ConflictError(f"version {version} of model {quote(model.name)} is the default already")
            trial = ExperimentSettings.model_validate({"version": stored.number, "mode": mode, "share": share})
            if share and mode == "canary" and not force:
                self._writable(stored)
                with suppress(LoadError):  # then it answers nobody, and the trial's report says why
                    await self._check_harmless(model, stored.number)
            if share:
                await self._change(
                    partial(self._writable(stored).set_line, stored.settings_path, "trial", trial.model_dump())
                )
            else:
                await self._end_trial_of(model, stored)
            await self._repository.adopt(model.name, stored.number)
        return model

    async def promote(self, name: str, version: str, force: bool = False, expected: str | None = None) -> ServedModel:
        """The candidate is loaded first, so that one that can't serve stays a candidate."""
        async with self._turn:
            model, stored = await self._find(name, version)
            listing = model.listing
            _check_default(model, model.status()[0].version, expected)
            _check_is_candidate(model, stored)
            _check_unpinned(model)
            _check_can_move(_folder_of(stored))
            if (highest := max(listing.released, default=0)) > stored.number:
                raise ConflictError(
                    f"model {quote(model.name)} has a higher version, {highest}, which would stay the default"
                )
            await self._repository.load(name, version, even_if_held=False)
            try:
                if not force:
                    await self._check_harmless(model, stored.number)
                if (trial := listing.settings.trial) and (
                    older := listing.versions.get(min(trial.version, stored.number))
                ):
                    await self._end_trial_of(model, older)  # or an older canary would go on answering
                await self._move(model, stored, stored.home / str(stored.number))
            finally:  # a refused candidate need not stay in memory
                await self._adopt(model, stored.number)
        return model

    async def roll_back(self, name: str, expected: str | None = None) -> ServedModel:
        """The default's folder moves to `withdrawn/`, once the version before it has loaded."""
        async with self._turn:
            await self._repository.rescan()
            model = self._repository.model(name)
            _check_unpinned(model)
            released = model.listing.released - model.failures.keys()
            current = int(model.default.version) if model.default else max(released, default=0)
            _check_default(model, str(current), expected)
            if released and current not in model.listing.versions:
                raise ConflictError(
                    f"version {current} of model {quote(model.name)} has been withdrawn or deleted already"
                )
            if later := [number for number in released if number > current]:
                raise ConflictError(
                    f"version {max(later)} would answer again after a restart; load it first, or delete it"
                )
            earlier = max(released - {current} - model.requested.withheld, default=None)
            if earlier is None:
                raise ConflictError(f"model {quote(model.name)} has no earlier version to go back to; push one")
            self._writable(stored := model.listing.versions[current])
            await self._repository.load(name, str(earlier), even_if_held=False)
            await self._move(model, stored, stored.home / WITHDRAWN / str(current))
            await self._adopt(model, earlier)
        return model

    async def discard(self, name: str, version: str) -> ServedModel:
        async with self._turn:
            model, stored = await self._find(name, version)
            _check_is_candidate(model, stored)
            await self._prepare_to_leave(model, stored)
            await self._change(partial(self._writable(stored).delete, _folder_of(stored)))
            await self._adopt(model, stored.number)
        return model

    async def _adopt(self, model: ServedModel, version: int) -> None:
        await self._repository.adopt(model.name, version)
        await self._repository.rescan()  # which removes a folder that a handler was using until now

    async def _check_harmless(self, model: ServedModel, version: int) -> None:
        changes = await self.changes(model, version, is_an_order=True)
        if any(change.breaks for change in changes):
            raise ConflictError(
                f"version {version} of model {quote(model.name)} would break the default's callers: "
                f"{'; '.join(change.text for change in changes)}. To go ahead, add --force, or ?force=true"
            )

    async def _signature(self, model: ServedModel, version: int, is_an_order: bool) -> ModelInfo | str:
        """Or why it can't load. A version that this server has never loaded is tried out, once."""
        async with self._looking:
            stored, ready = model.listing.versions.get(version), model.ready.get(version)
            if ready and (ready.stored == stored or ready is model.default):
                return ready.info
            if stored is None:
                return "its files are gone"
            seen, known = model.signatures.get(version, (None, ""))
            if seen == stored and (isinstance(known, ModelInfo) or not is_an_order):
                return known
            seconds = model.listing.settings.timeout if is_an_order else 0
            try:
                found: ModelInfo | str = await self._repository.try_out(stored, seconds)
            except OverloadedError:
                raise
            except ModelpoolError as error:
                found = str(error)
            model.signatures[version] = stored, found
            return found

    async def _find(self, name: str, version: str) -> tuple[ServedModel, StoredVersion]:
        await self._repository.rescan()
        model = self._repository.model(name)
        if (stored := model.listing.versions.get(model.number_of(version))) is None:
            raise ConflictError(f"the files of version {version} of model {quote(model.name)} are gone")
        return model, stored

    async def _move(self, model: ServedModel, stored: StoredVersion, target: Path) -> None:
        await self._prepare_to_leave(model, stored)
        await self._change(partial(self._writable(stored).move, _folder_of(stored), target))

    async def _prepare_to_leave(self, model: ServedModel, stored: StoredVersion) -> None:
        """Before its folder goes, so that a crash can't leave a trial behind, or the number free."""
        await self._change(partial(self._writable(stored).claim, stored.home, stored.number))
        await self._end_trial_of(model, stored)

    async def _end_trial_of(self, model: ServedModel, stored: StoredVersion) -> None:
        if (trial := model.listing.settings.trial) and trial.version == stored.number:
            await self._change(
                partial(self._writable(stored).set_line, stored.settings_path, "trial", None, stored.number)
            )

    async def _change(self, change: Callable[[], Result]) -> Result:
        async with self._repository.scanning:  # a scan that straddled a rename could miss the version
            try:
                with writing():
                    return await asyncio.to_thread(change)
            except LoadError as error:
                raise ConflictError(str(error)) from error

    def place_for(self, name: str) -> tuple[str, Path, Store]:
        models = self._repository.models
        if name in models and (versions := models[name].listing.versions):
            stored = versions[max(versions)]
            return name, stored.home, self._writable(stored)
        if not could_name_a_model(name):
            raise InvalidInputError(f"{quote(name)} can't be a model's name, since it is also its folder's")
        if twin := next((other for other in models if other != name and other.casefold() == name.casefold()), None):
            raise ConflictError(f"there is a model named {quote(twin)}; use that name, or one that differs more")
        homes = {one.home for model in models.values() for one in model.listing.versions.values()}
        for source in self._repository.sources:
            if (
                source.is_folder
                and source.name is None
                and source.path not in homes
                and os.access(source.path, os.W_OK)
            ):
                return name, source.path / name, source.store
        raise ConflictError(f"no source can take a new model; {_REMEDY}")

    def _writable(self, stored: StoredVersion) -> Store:
        if not stored.home.is_dir() or not os.access(stored.home, os.W_OK):
            where = "a read-only folder" if stored.home.is_dir() else "a lone file, or from the hub"
            raise ConflictError(f"model {quote(stored.name)} is served from {where}; {_REMEDY}")
        return self._source_of(stored.home).store

    def _source_of(self, home: Path) -> Source:
        return next(source for source in self._repository.sources if source.path in (home, home.parent))


def _folder_of(stored: StoredVersion) -> Path:
    assert stored.folder is not None
    return stored.folder


def _drop_shared_settings(own: Path, home: Path) -> None:
    """Only a new model takes its settings from a push."""
    if own.exists() and home.is_dir():
        if _own_lines(own) != _own_lines(home / SETTINGS):
            raise LoadError(f"its {SETTINGS} is not the model's, which all versions share; edit that one instead")
        own.unlink()


def _own_lines(path: Path) -> dict[str, object]:
    return {key: value for key, value in written_in(path).items() if key not in ("trial", "tuned")}


def _check_default(model: ServedModel, default: str | None, expected: str | None) -> None:
    if expected not in (None, default):
        raise ConflictError(f"version {quote(expected)} of model {quote(model.name)} is not the default; {default} is")


def _check_is_candidate(model: ServedModel, stored: StoredVersion) -> None:
    if not stored.is_candidate:
        raise ConflictError(f"version {stored.number} of model {quote(model.name)} is not a candidate")


def _check_can_move(folder: Path) -> None:
    for link in filter(Path.is_symlink, (folder, *folder.rglob("*"))):
        target = link.readlink()
        if not target.is_absolute() and not Path(os.path.normpath(link.parent / target)).is_relative_to(folder):
            raise ConflictError(
                f"{quote(link.name)} is a relative link that moving its folder would break; make it absolute"
            )


def _check_unpinned(model: ServedModel) -> None:
    if (pinned := model.listing.settings.version) is not None:
        raise ConflictError(f"the settings of model {quote(model.name)} pin version {pinned}; remove the pin first")
