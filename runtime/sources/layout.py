"""Which models and versions a source holds, going by the names of its files."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines import is_graph, mlflow
from modelpool.runtime.engines.tabular.files import is_pickle, is_table_model
from modelpool.runtime.sources.handler_code import FILE as HANDLER
from modelpool.runtime.sources.handler_code import wraps_a_model
from modelpool.runtime.sources.hub import SCHEME
from modelpool.runtime.sources.manifest import ModelFile, fold
from modelpool.runtime.sources.places import CANDIDATES, WITHDRAWN, is_version
from modelpool.runtime.sources.precedence import is_made_of_steps, merged
from modelpool.runtime.sources.pretrained import needs_export, was_exported, weights_in
from modelpool.runtime.sources.source import Source, normal_name, resolve

IsModel: TypeAlias = Callable[[Path], bool]
_NEARLY_A_VERSION = re.compile(r"(?:v|version)?[-_ ]?(\d+)((?:[._-]\d+)*)", re.IGNORECASE | re.ASCII)


def model_files(source: Source) -> list[ModelFile]:
    """Raises OSError if the source can't be read."""
    if source.is_folder:
        found = merged(
            *(list(_in_source_folder(source.path, kind)) for kind in (is_graph, is_made_of_steps, is_table_model))
        )
    else:
        source.path.stat()
        found = [replace(lone_file(source.path), alias=source.alias, task_leads=source.task_leads)]
    if source.name is None:
        return found
    if len(names := sorted({file.name for file in found if file.is_exact} or {file.name for file in found})) > 1:
        raise LoadError(f"{quote(source.name)} names a source that holds several models: {quote(names)}")
    return [replace(file, name=source.name) for file in found if file.name in names]


def lone_file(path: Path, siblings: dict[str, Path] | None = None) -> ModelFile:
    siblings = siblings or _by_folded_name(_entries(path.parent))
    stem = fold(path.stem)
    example = siblings.get(f"{stem}.example.npz") or (siblings.get("example.npz") if stem == "model" else None)
    handler = siblings.get(f"{stem}.{HANDLER}") or (siblings.get(HANDLER) if stem == "model" else None)
    return ModelFile(normal_name(path.stem), 1, path, path, siblings.get(f"{stem}.toml"), example, handler=handler)


def named_file(path: Path) -> ModelFile:
    """A file with the settings and example that it has when its folder is served."""
    in_a_version = _is_version(path.parent) and fold(path.stem) == "model"
    homes = path.parents[2:0:-1] if in_a_version else ()  # a candidate lies one folder deeper
    versions = (file for home in homes for file in _in_model_folder(home, lambda one: one == path))
    return next((file for file in versions if file.path == path), None) or lone_file(path)


def one_model(text: str) -> ModelFile:
    """The model that a file, a folder or a hub address stands for: of several versions, the highest."""
    if not text.lower().startswith(SCHEME) and not Path(text).is_dir():
        try:
            return named_file(Path(text))
        except OSError:  # its folder can't be listed, and loading it will say if that matters
            return ModelFile(Path(text).stem, 1, Path(text), Path(text), None, None)
    if not (source := resolve(text)).is_folder:
        return model_files(source)[0]
    files = [file for file in model_files(source) if not file.hint and not file.is_candidate]
    if len({file.name for file in files}) != 1:
        raise LoadError(f"{text} is a folder with {'several models; name one' if files else 'no model in it'}")
    if any(file.kind != "model" or wraps_a_model(file.handler) for file in files):
        raise LoadError(f"{text} has a handler or a pipeline, which only a server runs; name a model file in it")
    return max(files, key=lambda file: (file.is_exact, file.version))


def drafted(folder: Path, home: Path, name: str) -> ModelFile:
    """The version that a hidden folder will be, once it is in the model's."""
    files, siblings = _by_folded_name(_entries(folder)), _by_folded_name(_entries_if_readable(home))
    named_model = [path for path in files.values() if fold(path.stem) == "model"]
    tables = sorted(filter(is_table_model, named_model), key=is_pickle)
    paths = [*filter(is_graph, named_model)] or [*filter(is_made_of_steps, files.values())] or tables[:1]
    if len(paths) != 1:
        problem = "several models" if paths else "no model.onnx, or other model.* in a served format,"
        remedy = "; run `modelpool export` first" if weights_in(folder) else ""
        raise LoadError(f"it has {problem} at its top{remedy}")
    example, handler = (files.get(one) or siblings.get(one) for one in ("example.npz", HANDLER))
    return ModelFile(name, 0, paths[0], home, siblings.get("model.toml"), example, folder, handler=handler)


def could_name_a_model(name: str) -> bool:
    is_plain = name.isprintable() and name == name.strip() and not name.startswith(".") and not {*name} & {"/", "\\"}
    is_taken = name in (CANDIDATES, WITHDRAWN) or _NEARLY_A_VERSION.fullmatch(name)
    return is_plain and not is_taken and 0 < len(name.encode()) <= 200


def _in_source_folder(folder: Path, is_model: IsModel) -> Iterator[ModelFile]:
    entries = _entries(folder)
    siblings = _by_folded_name(entries)
    found: list[ModelFile] = []
    for entry in entries:
        if entry.is_dir():
            found += _in_model_folder(entry, is_model)
        elif is_model(entry) and is_model is not is_made_of_steps:
            found.append(lone_file(entry, siblings))
    if _is_one_models_folder(folder, entries, found, is_model):
        return _in_model_folder(folder, is_model)
    if weights := weights_in(folder):
        if was_exported(folder) or not found:
            return iter([replace(file, is_exact=True) for file in _in_model_folder(folder, is_model)])
        # Its graph has always been served under the file's name, or as "onnx".
        return (replace(file, alias=normal_name(folder.name)) if file.path == weights else file for file in found)
    homes = {file.home for file in found if file.is_exact} - {folder / CANDIDATES, folder / WITHDRAWN}
    only_kept = (
        found and not homes and any(_is_version(entry) for entry in entries)
    )  # of another format than its versions
    if (homes or only_kept or all(_NEARLY_A_VERSION.fullmatch(file.home.name) for file in found)) and all(
        home.is_dir() and _is_version(home) for home in homes
    ):
        return _in_model_folder(folder, is_model)  # the source is itself one model's folder
    return iter(found)


def _is_one_models_folder(folder: Path, entries: list[Path], found: list[ModelFile], is_model: IsModel) -> bool:
    if is_model is is_made_of_steps:
        return not found and any(map(is_model, entries))
    return is_model is is_table_model and (folder / mlflow.FILE).is_file()


def _in_model_folder(home: Path, is_model: IsModel) -> Iterator[ModelFile]:
    # Candidates are listed first, so that one that another server is promoting is not missed.
    candidates, entries = _versions(home / CANDIDATES), _entries_if_readable(home)
    released, siblings = [*filter(_is_version, entries)], _by_folded_name(entries)
    taken, found = {int(folder.name) for folder in released}, []

    def model_file(path: Path, version: int, folder: Path | None, files: list[Path]) -> ModelFile:
        named = siblings | _by_folded_name(files)
        # Triton keeps a model that has external weights in a folder named like the file.
        file = path / path.name if path.is_dir() else path
        place = (
            normal_name(home.name),
            version,
            file,
            home,
            siblings.get("model.toml"),
            named.get("example.npz"),
            folder,
        )
        return ModelFile(
            *place,
            handler=named.get(HANDLER),
            task_leads=was_exported(file.parent) or needs_export(file) or path.parent != (folder or home),
        )

    for folder in (None, *released, *(one for one in candidates if int(one.name) not in taken)):
        files, version = (_entries_if_readable(folder), int(folder.name)) if folder else (entries, 1)
        found += [
            model_file(path, version, folder, files)
            for path in files
            if (fold(path.stem) == "model" or is_model is is_made_of_steps) and is_model(path)
        ]
    near = [model_file(weights, 1, None, entries)] if not found and (weights := weights_in(home)) else []
    for folder in sorted(set(entries) - {file.folder for file in found}):
        if number := _NEARLY_A_VERSION.fullmatch(folder.name):
            paths = [*filter(is_model, files := _entries_if_readable(folder))]
            paths = [path for path in paths if fold(path.stem) == "model"] or paths
            paths = paths or [*filter(None, [weights_in(folder)])]
            near += [model_file(path, -1 if number[2] else int(number[1]), folder, files) for path in paths]
    return iter([*found, *_judged(near, {file.version for file in found if not file.is_candidate})])


def _judged(near: list[ModelFile], exact: set[int]) -> Iterator[ModelFile]:
    """Files that are nearly in their places are served if each can mean only one thing, and none is exactly in its."""
    numbers = Counter(file.version for file in near)
    unclear = [file for file in near if exact or file.version < 0 or numbers[file.version] > 1]
    for file in unclear:
        number = file.version if file.version >= 0 and file.version not in exact else max(exact | {0, *numbers}) + 1
        here, place = (
            file.path.relative_to(file.home.parent),
            f"{file.home.name}/{number}/model{file.path.suffix.lower()}",
        )
        remedy = f"move it to {quote(place)}"
        if needs_export(file.path):
            remedy = f"`modelpool export` it to {quote(f'{file.home.name}/{number}')}"
        yield replace(file, is_exact=False, hint=f"{quote(str(here))} is not served; {remedy}")
    if not unclear:
        yield from (replace(file, is_exact=False) for file in near)


def _versions(folder: Path) -> list[Path]:
    return [entry for entry in _entries_if_readable(folder) if _is_version(entry)]


def _is_version(path: Path) -> bool:
    return is_version(path.name)


def _entries(folder: Path) -> list[Path]:
    """Hidden entries are partial copies, or the bookkeeping behind a Kubernetes volume's links."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name.isprintable())


def _entries_if_readable(folder: Path) -> list[Path]:
    try:
        return _entries(folder)
    except OSError:  # such as lost+found
        return []


def _by_folded_name(entries: list[Path]) -> dict[str, Path]:
    return {fold(entry.name): entry for entry in entries}
