"""Which versions of the libraries saved a file, and whether the installed ones promise to read it."""

import importlib
import re
import zipfile
from importlib.util import find_spec
from pathlib import Path

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.engines.tabular.files import is_pickle

_MODULES = {"scikit-learn": "sklearn", "xgboost": "xgboost", "lightgbm": "lightgbm"}
# In a pickle a few opcodes lie between the key and its value, and in a skops file the description of a string does.
_SKLEARN = re.compile(
    rb'_sklearn_version(?:": \{[^}]*?"content": "\\"|.{1,24}?)(\d+\.\d+(?:\.\d+)?(?:(?:rc|\.dev|\.post)\d+)?)',
    re.DOTALL,
)
_XGBOOST_BINARY = re.compile(rb"version\[#L\0{7}\x03i(.)i(.)i(.)", re.DOTALL)
_XGBOOST_JSON = re.compile(rb'"version"\s*:\s*\[\s*(\d+),\s*(\d+),\s*(\d+)')
_LIGHTGBM = re.compile(rb"tree(?:\n|\\+n|\\u000a)version=v(\d+)")


def saved_versions(source: Path) -> dict[str, str]:
    """The versions that a pickle or a skops file names, by package. It runs none of the file's code.

    LightGBM records only its major version.
    """
    content = _unpacked_pickle(source) if is_pickle(source) else _unpacked_zip(source)
    found = {"scikit-learn": _SKLEARN.search(content), "lightgbm": _LIGHTGBM.search(content)}
    versions = {package: match[1].decode() for package, match in found.items() if match}
    if b"xgboost.core" in content and (version := xgboost_version(content)):
        versions["xgboost"] = version
    return versions


def xgboost_version(content: bytes) -> str | None:
    if found := _XGBOOST_BINARY.search(content):
        return ".".join(str(ord(part)) for part in found.groups())
    return b".".join(found.groups()).decode() if (found := _XGBOOST_JSON.search(content)) else None


def check_pickled_by(package: str, saved: str) -> None:
    """A pickle holds a library's private state, which none of them promises to keep from one release to the next."""
    if not find_spec(_MODULES[package]):  # opening it says what to install
        return
    installed = importlib.import_module(_MODULES[package]).__version__
    if _release(installed)[: len(_release(saved))] != _release(saved):
        instead = "fit it again with" if package == "scikit-learn" else "use its `save_model` to write a file for"
        raise LoadError(f"{_mismatch(package, saved, installed)}, or {instead} {package} {installed}")


def check_written_by(package: str, saved: str | None, installed: str) -> None:
    """XGBoost and LightGBM read their own files from earlier releases, and promise nothing of later ones."""
    if saved and _release(saved) > _release(installed):
        raise LoadError(_mismatch(package, saved, installed))


def _mismatch(package: str, saved: str, installed: str) -> str:
    wanted = saved if "." in saved else f"{saved}.*"
    return (
        f"it was saved by {package} {saved}, and the installed {installed} may give other answers: "
        f"run pip install '{package}=={wanted}'"
    )


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def _unpacked_pickle(source: Path) -> bytes:
    from joblib import compressor

    with source.open("rb") as file:
        for name in ("Zlib", "Gzip", "BZ2", "LZMA", "XZ", "LZ4"):
            if file.peek(8).startswith((packing := getattr(compressor, f"{name}CompressorWrapper")()).prefix):
                return bytes(packing.decompressor_file(file).read())
        return file.read()


def _unpacked_zip(source: Path) -> bytes:
    with zipfile.ZipFile(source) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if not name.endswith((".npy", ".npz")))
