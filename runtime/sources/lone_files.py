"""Where a lone model file, and the files that go with it, belong in a folder of their own."""

from pathlib import Path

from modelpool.runtime.engines import mlflow
from modelpool.runtime.engines.tabular.saved_by import modules_in
from modelpool.runtime.sources.handler_code import modules_imported_by
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.places import EXAMPLE, HANDLER, REQUIREMENTS, SETTINGS
from modelpool.runtime.sources.pretrained import folder_of


def as_a_folder(manifest: Manifest) -> dict[str, Path]:
    main = manifest.main
    root = folder_of(main) or main.parent
    unused = _unused_modules(manifest)
    beside = [file for file in manifest.stamps if is_inside(file, main.parent) and file not in unused]
    names = {file: file.relative_to(main.parent).as_posix() for file in (*beside, *manifest.companions)}
    names |= {file: file.relative_to(root).as_posix() for file in manifest.descriptions if file.is_relative_to(root)}
    # An ONNX file names its weights inside itself. Other formats find theirs by the model's own name.
    renamed = (
        main,
        *filter(None, [manifest.quantised]),
        *(manifest.companions if main.suffix.lower() != ".onnx" else ()),
    )
    if manifest.kind == "model" and mlflow.FILE not in names.values():
        names |= {file: f"model{file.suffix.lower()}" for file in renamed}
    places = {HANDLER: manifest.handler, SETTINGS: manifest.settings, EXAMPLE: manifest.example}
    placed = {name: file for name, file in (places | {REQUIREMENTS: manifest.requirements}).items() if file}
    return {name: file for file, name in names.items() if file not in placed.values()} | placed


def _unused_modules(manifest: Manifest) -> set[Path]:
    """Scripts that only happen to lie beside a pickle. They may hold secrets, so they must not travel with it."""
    by_name: dict[str, list[Path]] = {}
    for file in manifest.modules:
        by_name.setdefault(file.relative_to(manifest.main.parent).parts[0].removesuffix(".py"), []).append(file)
    for name in (needed := ["code", *modules_in(manifest.main, by_name)] if by_name else []):
        needed += [imported for file in by_name.pop(name, ()) for imported in modules_imported_by(file)]
    return {file for files in by_name.values() for file in files} - {*manifest.handler_files}


def is_inside(file: Path, folder: Path) -> bool:
    return file.is_relative_to(folder) and ".." not in file.relative_to(folder).parts
