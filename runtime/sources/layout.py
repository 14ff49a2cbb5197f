"""Which models a source holds, and where their versions are."""

from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.core.settings import ModelSettings
from modelpool.runtime.engines import is_graph, mlflow
from modelpool.runtime.engines.genai.protocol import graph_for
from modelpool.runtime.sources import hub
from modelpool.runtime.sources.handler_code import defines_predict
from modelpool.runtime.sources.manifest import Manifest, is_model_file, precedence, read_lone_file, read_version
from modelpool.runtime.sources.places import (
    CANDIDATES,
    PUSHED,
    SETTINGS,
    VERSION_NAME,
    WITHDRAWN,
    entries_in,
    fold,
    is_version,
    normal_name,
)
from modelpool.runtime.sources.pretrained import needs_export, weights_in
from modelpool.runtime.sources.source import Source, resolve


@dataclass(frozen=True)
class StoredVersion:
    """One version as it was on disk. Equal ones load the same model."""

    name: str
    number: int
    manifest: Manifest
    home: Path
    """The model's folder, or the file itself if it is a lone one."""
    folder: Path | None = None
    """The version's own folder, if it has one."""
    settings: ModelSettings = field(default_factory=ModelSettings)
    """Those that take a reload."""

    @property
    def size(self) -> int:
        return self.manifest.size

    @property
    def is_candidate(self) -> bool:
        return self.folder is not None and self.folder.parent != self.home

    @property
    def was_pushed(self) -> bool:
        return self.folder is not None and (self.folder / PUSHED).exists()

    @property
    def settings_path(self) -> Path:
        """Whether or not the file exists."""
        return self.manifest.settings or (
            self.home / SETTINGS if self.home.is_dir() else self.home.with_suffix(".toml")
        )

    def is_current(self) -> bool:
        """Whether its files are still as they were when they were read."""
        if self.folder:
            return read_version(self.folder, self.home) == self.manifest
        is_lone = self.home.is_file() or self.home == self.manifest.main
        return (read_lone_file(self.home) if is_lone else read_version(self.home)) == self.manifest


@dataclass
class StoredModel:
    name: str
    home: Path
    versions: list[StoredVersion]
    warning: str | None = None
    """Names a model file that is not served, and says where to move it."""


def find_models(source: Source) -> list[StoredModel]:
    """Raises OSError if the source can't be read."""
    if source.is_folder:
        next(source.path.iterdir(), None)
        found = _in_source_folder(source.path)
    else:
        source.path.stat()
        found = [_lone_model(source.path)]
    if source.name is None:
        return found
    if len(found := [model for model in found if model.versions] or found) > 1:
        names = sorted(model.name for model in found)
        raise LoadError(f"{quote(source.name)} names a source that holds several models: {quote(names)}")
    name = source.name
    return [replace(one, name=name, versions=[replace(each, name=name) for each in one.versions]) for one in found]


def one_version(text: str) -> StoredVersion:
    """What a file, a folder or a hub address stands for, with no server: of several versions, the highest."""
    if not text.lower().startswith(hub.SCHEME) and not (path := Path(text).expanduser()).is_dir():
        return _named_file(path.absolute())
    if len(models := [model for model in find_models(resolve(text)) if model.versions]) != 1:
        raise LoadError(f"{text} is a folder with {'several models; name one' if models else 'no model in it'}")
    version = max(models[0].versions, key=lambda one: (not one.is_candidate, one.number))
    if version.manifest.kind != "model" or version.manifest.handler:
        raise LoadError(f"{text} has a handler or a pipeline, which only a server runs; name a model file in it")
    if version.manifest.problem:
        raise LoadError(f"{text}: {version.manifest.problem}")
    return version


def could_name_a_model(name: str) -> bool:
    is_plain = name.isprintable() and name == name.strip() and not name.startswith(".") and not {*name} & {"/", "\\"}
    is_taken = name in (CANDIDATES, WITHDRAWN) or VERSION_NAME.fullmatch(name)
    return is_plain and not is_taken and 0 < len(name.encode()) <= 200


def _named_file(path: Path) -> StoredVersion:
    """A file with the settings and the example that it has when its folder is served."""
    if is_version(path.parent.name):
        home = path.parents[2 if path.parents[1].name == CANDIDATES else 1]
        if (manifest := read_version(path.parent, home)) and manifest.main == path:
            return StoredVersion(home.name, int(path.parent.name), manifest, home, path.parent)
    return _lone_model(path).versions[0]


def _lone_model(path: Path, siblings: dict[str, Path] | None = None) -> StoredModel:
    name = normal_name(path.stem)
    return StoredModel(name, path, [StoredVersion(name, 1, read_lone_file(path, siblings), path)])


def _in_source_folder(folder: Path) -> list[StoredModel]:
    """A folder of models or, if its own files say so, one model that is named for the folder."""
    itself = _in_model_folder(folder)
    if any(one.folder is None and _fills_its_folder(one.manifest, folder) for one in itself.versions):
        return [itself]
    siblings = {fold(entry.name): entry for entry in entries_in(folder)}
    found = [_in_model_folder(entry) for entry in entries_in(folder) if entry.is_dir()]
    found = [model for model in found if model.versions or model.warning]
    files = sorted(
        (entry for entry in entries_in(folder) if is_model_file(entry) and not entry.is_dir()), key=precedence
    )
    has_other_models = any(is_graph(file) and fold(file.stem) != "model" for file in files) or any(
        could_name_a_model(model.name) and any(_is_in_place(one) for one in model.versions) for model in found
    )
    if (itself.warning or any(one.folder for one in itself.versions)) and not has_other_models:
        return [itself]
    by_name = {fold(model.name): model for model in found}
    for file in files:
        if (twin := by_name.get(fold(file.stem))) and not is_graph(file):  # such as the estimator that was exported
            twin.warning = f"{quote(file.name)} is not served, since {quote(twin.home.name)} has its name"
        else:
            found.append(_lone_model(file, siblings))
            by_name[fold(file.stem)] = found[-1]
    return found


def _fills_its_folder(manifest: Manifest, folder: Path) -> bool:
    return (
        bool(manifest.handler or manifest.kind == "pipeline" or weights_in(folder)) or (folder / mlflow.FILE).exists()
    )


def _in_model_folder(home: Path) -> StoredModel:
    name = normal_name(home.resolve().name if home.name == ".." else home.name)

    def versions_in(parent: Path) -> list[StoredVersion]:
        named = ((folder, VERSION_NAME.fullmatch(folder.name)) for folder in entries_in(parent))
        return [
            StoredVersion(name, -1 if match["minor"] else int(match["number"]), manifest, home, folder)
            for folder, match in named
            if match and (manifest := read_version(folder, home))
        ]

    # Candidates are listed first, so that one that another server is promoting is not missed.
    candidates, released = versions_in(home / CANDIDATES), versions_in(home)
    if (manifest := read_version(home)) and not (released and _is_a_shared_handler(manifest)):
        own = StoredVersion(name, 1, manifest, home)
        released += [own] if _is_in_place(own) or _fills_its_folder(manifest, home) else []
    served, unserved = _sort_out(released)
    numbers = {one.number for one in served}
    served += [one for one in candidates if one.number not in numbers and _is_in_place(one)]
    return StoredModel(name, home, served, _advice(unserved[0], numbers) if unserved else None)


def _is_a_shared_handler(manifest: Manifest) -> bool:
    return manifest.kind == "python" and not defines_predict(manifest.main)


def _is_in_place(version: StoredVersion) -> bool:
    """Whether it lies exactly where the layout puts it: `NAME/VERSION/model.*`, or `NAME/model.*`."""
    manifest, is_numbered = version.manifest, version.folder is None or is_version(version.folder.name)
    stem = fold(manifest.main.stem).partition("-00001-")[0]
    return is_numbered and (
        manifest.kind != "model" or stem in ("model", fold(mlflow.FILE)) or bool(graph_for(manifest.main))
    )


def _sort_out(versions: list[StoredVersion]) -> tuple[list[StoredVersion], list[StoredVersion]]:
    """Those that are served, and the rest. `v2/model.onnx` and `2/fraud.onnx` are, unless the owner uses the layout."""
    follows_the_layout = any(_is_in_place(one) and not one.was_pushed for one in versions)
    counts = Counter(one.number for one in versions)
    unserved = [
        one
        for one in versions
        if one.folder
        and not _is_in_place(one)
        and (follows_the_layout or one.number < 0 or counts[one.number] > 1 or one.manifest.problem)
    ]
    return [one for one in versions if one not in unserved], unserved


def _advice(version: StoredVersion, taken: set[int]) -> str:
    number = version.number if version.number >= 0 and version.number not in taken else max(taken | {0}) + 1
    main, folder = version.manifest.main, f"{version.home.name}/{number}"
    remedy = f"move it to {quote(f'{folder}/model{main.suffix.lower()}')}"
    if needs_export(main) or graph_for(main) or version.manifest.kind != "model":
        remedy = f"rename its folder to {quote(folder)}"
    return f"{quote(str(main.relative_to(version.home.parent)))} is not served; {remedy}"
