"""Finds a version's environment in the cache, or builds it there."""

import os
import platform
import re
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

from modelpool.runtime.core.errors import NEEDS_TRUST, LoadError
from modelpool.runtime.engines.contract import Environment, LoadOptions
from modelpool.runtime.engines.tabular.versions import release
from modelpool.runtime.environments import uv
from modelpool.runtime.environments.needs import OLDEST_PYTHON, SERVERS_PYTHON, Needs, installed_version, needs_of
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.requirements import package_of
from modelpool.runtime.system.cache import ENVIRONMENTS, EnvironmentCache, users_cache_folder
from modelpool.runtime.system.fingerprint import digest

# Compiling one of these takes many minutes, and then usually fails.
_ONLY_WHEELS = [f"--only-binary={name}" for name in ("numpy", "scipy", "pandas", "scikit-learn", "pyarrow")]
_PINNED_PYTHON = re.compile(r"# Python (\S+)")
_building: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def environment_for(manifest: Manifest, options: LoadOptions, watcher: uv.Watcher | None = None) -> Environment | None:
    """None if the server's own will do. It blocks for as long as an install takes."""
    cache = options.environments or EnvironmentCache(users_cache_folder() / ENVIRONMENTS)
    origin = (manifest.requirements or manifest.main).name
    try:
        needs = needs_of(manifest, options.trust)
        return _provide(needs, cache, options.trust, watcher or uv.Watcher()) if needs else None
    except LoadError as error:
        raise type(error)(f"{origin}: {error}") from error.__cause__
    except OSError as error:
        raise LoadError(f"{origin}: its environment can't be kept in {cache.folder}: {error.strerror}") from error


def pins_file(folder: Path, needs: Needs) -> Path:
    """Where `modelpool pack` says which versions an environment gets."""
    return folder / "pins" / f"{needs.key}.txt"


def pins_of(environment: Environment) -> str:
    return f"# Python {environment.minor_python}\n{as_pins(environment.packages)}"


def as_pins(packages: Mapping[str, str]) -> str:
    """A local version, such as torch's `+cpu`, is in no public index."""
    return "".join(f"{name}=={version.partition('+')[0]}\n" for name, version in packages.items())


def versions_of(distributions: Iterable[metadata.Distribution]) -> dict[str, str]:
    return dict(sorted((package_of(one.name) or one.name, one.version) for one in distributions))


def as_installed(line: str) -> str:
    """A requirement for the server's own packages. A CPU build of one counts, and hashes no longer apply."""
    name, line = package_of(line), line.partition(" --hash")[0]
    return f"{name}-cpu{line[len(name) :]}" if name and installed_version(f"{name}-cpu") else line


def _provide(needs: Needs, cache: EnvironmentCache, trust: bool, watcher: uv.Watcher) -> Environment | None:
    pins = file.read_text() if (file := pins_file(cache.folder, needs)).is_file() else ""
    if pinned := _PINNED_PYTHON.match(pins):
        whole = replace(needs.whole, constraints=[*needs.whole.constraints, *pins.splitlines()[1:]])
        needs = replace(needs, whole=whole, python=None if pinned[1] == SERVERS_PYTHON else pinned[1])
    python = _other_python(needs)
    if not (pins or python) and needs.server_has_the_engine and _server_satisfies(needs):
        return None
    if not trust:
        raise LoadError(f"the server's packages don't satisfy it, and installing others {NEEDS_TRUST}")
    python = python or Path(sys.executable)
    key = digest([repr((needs.key, os.path.realpath(python), platform.machine())).encode()])
    while not _building[key].acquire(timeout=0.1):
        watcher.progress = watcher.progress or "waiting for another model's install of the same packages"
        watcher.check_wanted()
    try:
        entry = cache.entry(key, partial(_install, needs, python, watcher))
    finally:
        _building[key].release()
    version = re.search(r"version_info = (\S+)", (entry.folder / "pyvenv.cfg").read_text())
    found = metadata.distributions(path=[*map(str, entry.folder.glob("lib/*/site-packages"))])
    return Environment(entry, version[1] if version else "", versions_of(found), needs.origin)


def _other_python(needs: Needs) -> Path | None:
    if needs.python is None:
        return None
    is_supported = bool(re.fullmatch(r"3\.\d+", needs.python)) and release(needs.python) >= release(OLDEST_PYTHON)
    if is_supported and (found := uv.ask("python", "find", "--system", "--no-project", needs.python)):
        return Path(found)
    if needs.has_pickled_code:
        remedy = f"workers need {OLDEST_PYTHON} or later, so save the model again"
        remedy = f"run: uv python install {needs.python}" if is_supported else remedy
        raise LoadError(f"its pickled code runs only on Python {needs.python}, which was not found; {remedy}")
    return None


def _server_satisfies(needs: Needs) -> bool:
    if not needs.stated.lines:
        return True
    with tempfile.TemporaryDirectory() as folder:
        file = replace(needs.stated, lines=[*map(as_installed, needs.stated.lines)]).write(Path(folder))
        question = "pip", "install", "--check", "--no-build", "--directory", folder, "--python", sys.executable
        return uv.ask(*question, "--requirement", file) is not None


def _install(needs: Needs, python: Path, watcher: uv.Watcher, folder: Path) -> None:
    watcher.say(f"installing an environment for {needs.origin}")
    whole = needs.whole
    if unset := uv.variables_in([*whole.lines, *whole.constraints]) - os.environ.keys():
        raise LoadError(f"it uses the variable {min(unset)}, which is not set")
    has_an_index = any(re.match("-i|--index-url|--no-index", line) for line in whole.lines)
    if not (has_an_index or {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & os.environ.keys()) and uv.pip_setting("index-url"):
        whole = replace(whole, lines=[f"--index-url {uv.pip_setting('index-url')}", *whole.lines])
    # Inside the environment, so that a kill leaves nothing else behind.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        file, options = whole.write(Path(scratch)), ("--compile-bytecode", "--no-editable", *_ONLY_WHEELS)
        run = partial(uv.run, folder=Path(scratch).absolute(), lines=whole.lines, watcher=watcher)
        try:
            run(["venv", "--allow-existing", "--relocatable", "--no-project", "--python", python, folder.absolute()])
            run(["pip", "install", "--python", folder.absolute(), *options, "--requirement", file.name])
        except LoadError as error:
            raise type(error)(f"its environment can't be installed: {error}") from None
