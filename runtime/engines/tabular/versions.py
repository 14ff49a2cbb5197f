"""Whether the installed version of a library promises to read what another version saved."""

import importlib
import re
from importlib.util import find_spec

from modelpool.runtime.core.errors import LoadError

_MODULES = {"scikit-learn": "sklearn", "xgboost": "xgboost", "lightgbm": "lightgbm"}


def reads_pickles_of(installed: str, saved: str) -> bool:
    """A pickle holds a library's private state, which none of them promises to keep from one release to the next."""
    return release(installed)[: len(release(saved))] == release(saved)


def check_pickled_by(package: str, saved: str) -> None:
    if not find_spec(_MODULES[package]):  # opening it says what to install
        return
    if not reads_pickles_of(installed := importlib.import_module(_MODULES[package]).__version__, saved):
        raise LoadError(_mismatch(package, saved, installed))


def check_written_by(package: str, saved: str | None, installed: str) -> None:
    """XGBoost and LightGBM read their own files from earlier releases, and promise nothing of later ones."""
    if saved and release(saved) > release(installed):
        raise LoadError(_mismatch(package, saved, installed))


def _mismatch(package: str, saved: str, installed: str) -> str:
    wanted = saved if "." in saved else f"{saved}.*"
    return (
        f"it was saved by {package} {saved}, and the installed {installed} may give other answers: "
        f"put {package}=={wanted} in its requirements.txt, and serve it with --trust-models"
    )


def release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]
