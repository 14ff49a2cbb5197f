"""What a pickle or a skops file says of the libraries that saved it. None of its code is run."""

import pkgutil
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from modelpool.runtime.engines.tabular.files import is_pickle

# In a pickle a few opcodes lie between the key and its value, and in a skops file the description of a string does.
_SKLEARN = rb'_sklearn_version(?:": \{[^}]*?"content": "\\"|.{1,24}?)(\d+\.\d+(?:\.\d+)?(?:(?:rc|\.dev|\.post)\d+)?)'
_XGBOOST_BINARY = rb"version\[#L\0{7}\x03i(.)i(.)i(.)"
_XGBOOST_JSON = rb'"version"\s*:\s*\[\s*(\d+),\s*(\d+),\s*(\d+)'
_LIGHTGBM = rb"tree(?:\n|\\+n|\\u000a)version=v(\d+)"
_DECOMPRESSORS = {
    (b"BZ",): "bz2:BZ2Decompressor",
    (b"\xfd7zXZ", b"]\0"): "lzma:LZMADecompressor",
    (b'\x04"M\x18',): "lz4.frame:LZ4FrameDecompressor",
}
_CHUNK, _OVERLAP = 2**20, 1024


def saved_versions(source: Path) -> dict[str, str]:
    """By package. LightGBM records only its major version."""
    patterns = {"scikit-learn": _SKLEARN, "lightgbm": _LIGHTGBM, "xgboost": rb"xgboost\.core"}
    found = _search(_chunks(source), patterns)
    versions = {package: groups[0].decode() for package, groups in found.items() if groups}
    if "xgboost" in found and (version := xgboost_version(_chunks(source))):
        versions["xgboost"] = version
    return versions


def xgboost_version(chunks: Iterable[bytes]) -> str | None:
    found = _search(chunks, {"binary": _XGBOOST_BINARY, "json": _XGBOOST_JSON})
    if "binary" in found:
        return ".".join(str(ord(part)) for part in found["binary"])
    return b".".join(found["json"]).decode() if found else None


def names_in(source: Path, names: Iterable[str]) -> set[str]:
    """Those of these names, such as modules', that it mentions."""
    return {*_search(_chunks(source), {name: re.escape(name.encode()) for name in names})}


def modules_in(source: Path, names: Iterable[str]) -> set[str]:
    """Those of these top-level modules from which it takes a class or a function."""
    # As a pickle writes a module's name since protocol 4, as it did before, and as skops does.
    forms = rb'\x8c.NAME(?:\.[\w.]+)?\x94|cNAME(?:\.[\w.]+)?\n[\w.]+\n[qrp]|"(?:__module__|module_path)": "NAME[".]'
    return {*_search(_chunks(source), {name: forms.replace(b"NAME", re.escape(name.encode())) for name in names})}


def _search(chunks: Iterable[bytes], patterns: Mapping[str, bytes]) -> dict[str, tuple[bytes, ...]]:
    """The groups of each pattern's first match. One that a chunk's end may have cut is read again with the next."""
    found: dict[str, tuple[bytes, ...]] = {}
    unsettled, text = dict(patterns), b""
    for chunk in chunks:
        text = text[-_OVERLAP:] + chunk
        for name, pattern in [*unsettled.items()]:
            if match := re.search(pattern, text, re.DOTALL):
                found[name] = match.groups()
                if match.start() < len(text) - _OVERLAP:
                    del unsettled[name]
    return found


def _chunks(source: Path) -> Iterator[bytes]:
    if not is_pickle(source):
        with zipfile.ZipFile(source) as archive:
            yield from (archive.read(name) for name in archive.namelist() if not name.endswith((".npy", ".npz")))
        return
    with source.open("rb") as file:
        start = file.peek(8)
        name = next((name for prefixes, name in _DECOMPRESSORS.items() if start.startswith(prefixes)), None)
        unpacker = pkgutil.resolve_name(name)() if name else None
        if start.startswith((b"x", b"\x1f\x8b")):
            unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which tells gzip from zlib
        while chunk := file.read(_CHUNK):
            yield unpacker.decompress(chunk) if unpacker else chunk
