"""This server as part of a build context: its source, and the packages that the packed models take from it."""

import re
import shutil
from importlib import metadata, resources
from pathlib import Path

import tomlkit

from modelpool.runtime.engines import Engine
from modelpool.runtime.engines.tabular.saved_by import names_in
from modelpool.runtime.environments.building import as_installed, as_pins, versions_of
from modelpool.runtime.environments.needs import Needs, installed_version, saved_files
from modelpool.runtime.sources.handler_code import modules_imported_by
from modelpool.runtime.sources.manifest import Manifest

_PACKAGES = ("runtime", "service")
# The image has each of these extras if this machine has its package.
_FEATURES = {
    "audio": "av",
    "grpc": "grpcio-reflection",
    "otel": "opentelemetry-exporter-otlp",
    "storage": "obstore",
    "tables": "pyarrow",
}


class ServerPackages:
    """The image gets them at this machine's versions, so that it gives this machine's answers."""

    def __init__(self) -> None:
        self._extras = {extra for extra, package in _FEATURES.items() if installed_version(package)}
        self._lines: dict[str, None] = {}
        self._by_module = metadata.packages_distributions()

    def add(self, manifest: Manifest, engine: Engine | None, needs: Needs | None, has_its_own: bool) -> None:
        code = [] if has_its_own and manifest.requirements else [*manifest.handler_files]
        modules: set[str] = set()
        if engine and not (has_its_own and engine.requires):
            self._extras.add(engine.name)
            code += manifest.modules
            for file in saved_files(manifest):
                modules |= {name[:-1] for name in names_in(file, (f"{name}." for name in self._by_module))}
            modules |= {"mlflow", "pandas"} if engine.name == "mlflow" else set()
        own = {part.removesuffix(".py") for file in code for part in file.parts[-2:]}
        modules = (modules.union(*map(modules_imported_by, code)) - own - {"modelpool"}) & self._by_module.keys()
        self._lines |= dict.fromkeys(sorted(name for module in modules for name in self._by_module[module]))
        if needs and not has_its_own:
            self._lines |= dict.fromkeys(as_installed(line) for line in needs.stated.lines if "./" not in line)

    def write(self, folder: Path) -> None:
        for name in _PACKAGES:
            source = str(resources.files(f"modelpool.{name}"))
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        own = metadata.distribution("modelpool")
        project = {
            "name": "modelpool",
            "version": own.version,
            "dependencies": [*filter(None, map(self._if_wanted, own.requires or ()))],
            "scripts": {script.name: script.value for script in own.entry_points},
        }
        layout = {"package-dir": {f"modelpool.{name}": name for name in _PACKAGES}}
        setuptools = layout | {"package-data": {"*": ["**/*"]}}
        (folder / "pyproject.toml").write_text(tomlkit.dumps({"project": project, "tool": {"setuptools": setuptools}}))
        versions = versions_of(metadata.distributions())
        (folder / "constraints.txt").write_text(
            as_pins({name: versions[name] for name in versions if name != "modelpool"})
        )
        (folder / "requirements.txt").write_text("\n".join(["-c constraints.txt", ".", *self._lines, ""]))

    def _if_wanted(self, requirement: str) -> str | None:
        if not (found := re.search(r'(?:; | and )extra == "(.+)"$', requirement)):
            return requirement
        return requirement[: found.start()] if found[1] in self._extras else None
