"""Which names a handler defines, and which files it needs. Nothing here runs it."""

import ast
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from modelpool.runtime.sources.places import entries_in

# These change while a server runs, or are an editor's, so they are no part of a version.
_IGNORED_ENDINGS = (".log", "nohup.out", "~", ".tmp", ".part", "__pycache__")


class _Module(NamedTuple):
    names: frozenset[str]
    """Those that it binds at its top level."""
    mentions: frozenset[str]


def defines_predict(handler: Path) -> bool:
    names = _parse(handler).names
    if "*" in names:
        names = names.union(*(_parse(file).names for file in files_named_by(handler)))
    return "predict" in names


def names_mentioned_by(handler: Path) -> frozenset[str]:
    """The files and folders that its imports and its strings could stand for."""
    return _parse(handler).mentions


def modules_imported_by(file: Path) -> set[str]:
    return {name.removesuffix(".py") for name in _parse(file).mentions if name.endswith(".py")}


def files_in(folder: Path, leaving_out: Collection[Path] = (), outer: tuple[Path, ...] = ()) -> Iterator[Path]:
    """All that code in a folder could open."""
    if (real := folder.resolve()) in outer or (folder / "pyvenv.cfg").exists():
        return
    for entry in entries_in(folder):
        if entry in leaving_out or entry.name.endswith(_IGNORED_ENDINGS):
            continue
        if entry.is_dir():
            yield from files_in(entry, outer=(*outer, real))
        elif entry.is_file():
            yield entry


def files_named_by(handler: Path) -> list[Path]:
    """For a handler in a folder that it shares: itself, and the files and folders beside it that its code names."""
    beside, found = {entry.name: entry for entry in entries_in(handler.parent)}, {handler: None}
    for file in (unread := [handler]):
        for entry in (beside.pop(name) for name in sorted(_parse(file).mentions & beside.keys())):
            new = [*files_in(entry)] if entry.is_dir() else [entry] * (not entry.name.endswith(_IGNORED_ENDINGS))
            found |= dict.fromkeys(new)
            unread += new
    return [*found]


def _parse(path: Path) -> _Module:
    if path.suffix.lower() == ".py":
        with suppress(OSError):
            status = path.stat()
            return _parse_once(path, (status.st_size, status.st_ctime_ns, status.st_ino))
    return _Module(frozenset(), frozenset())


@lru_cache(maxsize=4096)
def _parse_once(path: Path, _stamp_as_key: object) -> _Module:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # loading it will say what is wrong
        return _Module(frozenset(), frozenset())
    mentions = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            mentions.add(node.value.lstrip("./").partition("/")[0])
        elif isinstance(node, ast.alias | ast.ImportFrom):
            package = (node.name if isinstance(node, ast.alias) else node.module or "").partition(".")[0]
            mentions |= {package, f"{package}.py"}
    return _Module(frozenset(_names_bound(tree)), frozenset(mentions))


def _names_bound(parent: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.ClassDef):
            yield from _names_bound(node)
