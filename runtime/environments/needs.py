"""What a version needs: its requirements file, its engine's packages, and the versions that its pickle names."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.engines import engines_for, mlflow
from modelpool.runtime.engines.faults import loading
from modelpool.runtime.engines.tabular.files import is_pickle
from modelpool.runtime.engines.tabular.saved_by import names_in, saved_versions
from modelpool.runtime.engines.tabular.versions import reads_pickles_of, release
from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.requirements import Requirements, package_of, read_requirements, without_credentials
from modelpool.runtime.system.fingerprint import digest

SERVERS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
OLDEST_PYTHON, _OLDEST_NUMPY = "3.10", "numpy>=1.24"
_RECIPE = "environment 1"  # change it when the same needs would give another environment
# An old scikit-learn sets no upper bounds, and fails with much later libraries. Each row has the last release
# that it is for, the newest Python that those have wheels for, and the bounds.
_CONTEMPORARIES = [
    ([1, 1], "3.10", ["numpy<1.25", "scipy<1.11", "pandas<2.1"]),
    ([1, 3], "3.11", ["numpy<2", "scipy<1.13", "pandas<2.3"]),
    ([1, 5], "3.12", ["scipy<1.15", "pandas<3"]),
    ([1, 7], "3.13", ["scipy<1.17", "pandas<3"]),
]
_PICKLED_CODE = ("CodeType", "_make_function", "_make_skel_func")  # how cloudpickle writes a function's bytecode
_CPU_WHEELS = "sys_platform == 'linux' and platform_machine == 'x86_64'"
_OTHER_WHEELS = "sys_platform != 'linux' or platform_machine != 'x86_64'"


@dataclass(frozen=True)
class Needs:
    stated: Requirements
    """What its requirements file says."""
    whole: Requirements
    """What an environment of its own gets."""
    origin: str
    server_has_the_engine: bool
    """At versions that read its pickle."""
    python: str | None
    """The version that it would best run on, if that is not the server's."""
    has_pickled_code: bool
    """Bytecode runs on only the version of Python that wrote it."""

    @property
    def key(self) -> str:
        """The same for files that differ only in their comments, their order or their credentials."""
        whole = self.whole
        lists = [sorted(map(without_credentials, lines), key=_order) for lines in (whole.lines, whole.constraints)]
        return digest([repr((_RECIPE, lists, [*whole.copies], self.python)).encode(), *whole.copies.values()])


def may_have_needs(manifest: Manifest) -> bool:
    """It opens no file."""
    return bool(manifest.requirements or _engine_packages(manifest))


def needs_of(manifest: Manifest, trust: bool) -> Needs | None:
    """Without trust nothing can be installed, so only a requirements file that its owner wrote is looked at."""
    described = _mlflow_model(manifest)
    if not may_have_needs(manifest) or not (trust or (manifest.requirements and not described)):
        return None
    stated, main, engine_packages = read_requirements(manifest.requirements), manifest.main, _engine_packages(manifest)
    if described and described.flavour != mlflow.PYFUNC and not manifest.handler:  # these are served without MLflow
        stated.lines = [line for line in stated.lines if package_of(line) not in ("mlflow", "mlflow-skinny")]
    saved: dict[str, str] = {}
    mentioned: set[str] = set()
    if trust:
        with loading("its library"):
            saved, mentioned = _read_pickles(manifest)
    packages = [*engine_packages, *(["skops"] if main.suffix.lower() == ".skops" else [])]
    python, bounds = _contemporaries(saved, mentioned, stated)
    if described and described.python:
        python = described.python
    has_the_engine = all(map(installed_version, packages)) and all(
        reads_pickles_of(installed_version(package) or "", version) for package, version in saved.items()
    )
    packages += ["cloudpickle"] * ("cloudpickle" in mentioned) + ["pydantic"] * bool(manifest.handler)
    if "mlflow" in packages:  # before 2.12 it imports pkg_resources, which later releases of setuptools lack
        packages, bounds = [*packages, "setuptools"], [*bounds, "setuptools<81"]
    origin = (manifest.requirements or main).name
    whole = _completed(stated, packages, saved, bounds)
    has_code = not mentioned.isdisjoint(_PICKLED_CODE) and bool(described and described.python)
    return Needs(stated, whole, origin, has_the_engine, None if python == SERVERS_PYTHON else python, has_code)


def installed_version(package: str) -> str | None:
    """In the server's environment. A package's lighter build counts too."""
    for name in (package, f"{package}-cpu", f"{package}-skinny"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def saved_files(manifest: Manifest) -> list[Path]:
    """Its pickles, or its skops file."""
    if manifest.main.name == mlflow.FILE:
        return [path for path in manifest.modules if is_pickle(path) and path.parent == manifest.main.parent]
    return [manifest.main] * (is_pickle(manifest.main) or manifest.main.suffix.lower() == ".skops")


def _engine_packages(manifest: Manifest) -> tuple[str, ...]:
    return next((engine.requires for engine in engines_for(manifest.main)), ()) if manifest.kind == "model" else ()


def _mlflow_model(manifest: Manifest) -> mlflow.MlflowModel | None:
    with suppress(LoadError):  # loading it says why
        described = mlflow.read_mlmodel(manifest.main.parent)
        return described if described and described.file == manifest.main.name else None
    return None


def _read_pickles(manifest: Manifest) -> tuple[dict[str, str], set[str]]:
    saved: dict[str, str] = {}
    mentioned: set[str] = set()
    for path in saved_files(manifest):
        saved |= saved_versions(path)
        mentioned |= names_in(path, ("numpy.core", "numpy._core", "cloudpickle", *_PICKLED_CODE))
    return saved, mentioned


def _contemporaries(saved: dict[str, str], mentioned: set[str], stated: Requirements) -> tuple[str | None, list[str]]:
    """The Python that a pickle needs if the server's is too new, and bounds on the libraries that it doesn't name."""
    # A booster's estimator names no scikit-learn, and these releases of them fail with 1.6 and later.
    is_an_old_booster = release(saved.get("lightgbm", "4")) < [4] or release(saved.get("xgboost", "3")) <= [2, 1]
    pins = (line.partition("==")[2] for line in stated.lines if package_of(line) == "scikit-learn")
    named = saved.get("scikit-learn") or next(filter(None, pins), None)
    fitted_by = release(named or ("1.5" if is_an_old_booster else "999"))
    python, bounds = next((row[1:] for row in _CONTEMPORARIES if fitted_by <= row[0]), (SERVERS_PYTHON, []))
    bounds = [*bounds, *["scikit-learn<1.6"] * (is_an_old_booster and not named)]
    if "numpy._core" in mentioned:  # as numpy 2 calls it
        bounds = [*bounds, "numpy>=2"]
    elif "numpy.core" in mentioned:
        python, bounds = min(python, "3.12", key=release), [*bounds, "numpy<2"]
    return python if release(python) < release(SERVERS_PYTHON) else None, bounds


def _completed(stated: Requirements, packages: list[str], saved: dict[str, str], bounds: list[str]) -> Requirements:
    """The file's own pins win over what a pickle suggests."""

    def names(lines: list[str]) -> set[str]:
        return {re.sub("-(cpu|skinny)$", "", package_of(line) or "") for line in lines}

    named = names(stated.lines)
    pinned = names([line for line in stated.lines + stated.constraints if re.match(r"[^;]*(==|@)", line)])
    lines = [*stated.lines, _OLDEST_NUMPY]
    for package in dict.fromkeys([*saved, *packages]):
        version = "" if package in pinned else saved.get(package, "")
        pin = version and f"=={version}{'' if '.' in version else '.*'}"
        if package == "xgboost" and package not in named | pinned and release(version or "3.0") > [2, 1]:
            lines += [f"xgboost-cpu{pin}; {_CPU_WHEELS}", f"xgboost{pin}; {_OTHER_WHEELS}"]  # 300 MB less of CUDA
        elif package not in named:
            lines.append(package + pin)
        elif pin:
            bounds = [*bounds, package + pin]
    free = [bound for bound in bounds if package_of(bound) not in pinned]
    return replace(stated, lines=lines, constraints=[*stated.constraints, *dict.fromkeys(free)])


def _order(line: str) -> str:
    """Options keep theirs, since that of indexes matters."""
    return "" if line.startswith("-") else line
