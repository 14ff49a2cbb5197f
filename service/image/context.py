"""Writes a build context: a Dockerfile, the models, their environments' pins, and this server."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelpool.runtime.core.errors import NEEDS_TRUST, LoadError, quote
from modelpool.runtime.core.settings import PoolOptions, read_settings
from modelpool.runtime.engines import Engine, choose_engine
from modelpool.runtime.engines.contract import Environment, LoadOptions
from modelpool.runtime.environments.building import pins_file, pins_of
from modelpool.runtime.environments.needs import SERVERS_PYTHON, needs_of
from modelpool.runtime.library.export import Exported
from modelpool.runtime.sources.layout import StoredVersion, find_models
from modelpool.runtime.sources.lone_files import as_a_folder, is_inside
from modelpool.runtime.sources.places import SETTINGS
from modelpool.runtime.sources.pretrained import folder_of, needs_export
from modelpool.runtime.sources.requirements import read_requirements, without_credentials
from modelpool.runtime.sources.source import Source
from modelpool.service.image.server import ServerPackages


def write_context(
    installed: Sequence[tuple[StoredVersion, Environment | None]], options: LoadOptions, folder: Path
) -> None:
    server, pythons = ServerPackages(), set()
    (folder / "environments/pins").mkdir(parents=True)
    for stored, _ in installed:
        _copy(stored, options, folder / "models" / stored.name)
    copies = {
        (one.name, one.number): one for model in find_models(Source(folder / "models", True)) for one in model.versions
    }
    for stored, environment in installed:
        if (copy := copies.get((stored.name, stored.number))) is None:
            raise LoadError(f"move {quote(stored.manifest.main.name)} to {stored.name}/{stored.number}/, to pack it")
        needs = needs_of(copy.manifest, options.trust)
        if needs and environment:
            pins_file(folder / "environments", needs).write_text(pins_of(environment))
            pythons.add(environment.minor_python)
        server.add(copy.manifest, _engine_of(copy, options), needs, has_its_own=environment is not None)
    server.write(folder / "server")
    text = Path(__file__).with_name("Dockerfile").read_text()
    for name, value in {"PYTHON": SERVERS_PYTHON, "PYTHONS": " ".join(sorted(pythons)), "TRUST": options.trust}.items():
        text = text.replace(f"@{name}@", str(value))
    (folder / "Dockerfile").write_text(text)
    for path in (folder, *folder.rglob("*")):  # the image's user is not the files' owner
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def _engine_of(stored: StoredVersion, options: LoadOptions) -> Engine | None:
    manifest = stored.manifest
    settings = read_settings(manifest.settings, PoolOptions())
    name = settings.engine or (settings.tuned.engine if settings.tuned else None)
    engine = choose_engine(manifest.main, name) if manifest.kind == "model" else None
    if not options.trust and (manifest.handler or (engine and engine.runs_code(manifest.main))):
        raise LoadError(f"{quote(stored.name)} runs code of its own, so it {NEEDS_TRUST}")
    return engine


def _copy(stored: StoredVersion, options: LoadOptions, home: Path) -> None:
    manifest = stored.manifest
    if stored.home.is_dir():
        own = (*manifest.stamps, *filter(None, [manifest.settings]), manifest.main.with_name("training.json"))
        files = {str(path.relative_to(stored.home)): path for path in own if is_inside(path, stored.home)}
    else:
        files = as_a_folder(manifest)
    names = {path: name for name, path in files.items()}
    if needs_export(manifest.main):
        exported = Exported(manifest, options.cache)  # its files last as long as this name
        files = {name: path for name, path in files.items() if path not in (manifest.main, *manifest.companions)}
        place, folder = Path(names[manifest.main]).parent, exported.path.parent
        place = place if folder_of(manifest.main) in (None, manifest.main.parent) else place.parent
        written = (path for path in folder.rglob("*") if path.name not in ("checksum", SETTINGS))
        files |= {str(place / path.relative_to(folder)): path for path in written}
    requirements = read_requirements(manifest.requirements)
    for name, path in files.items():
        if path.is_file() and path not in requirements.files:
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).unlink(missing_ok=True)  # several versions may share it
            shutil.copy(path, home / name)
    if manifest.requirements:
        (place := (home / names[manifest.requirements]).parent).mkdir(parents=True, exist_ok=True)
        lines, constraints = (
            [*map(without_credentials, one)] for one in (requirements.lines, requirements.constraints)
        )
        replace(requirements, lines=lines, constraints=constraints).write(place)
