"""What a handler's file holds, told by reading it. Nothing here runs it."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

FILE = "handler.py"
_DEFINITION = re.compile(rb"^(?:async +)?def +(\w+)", re.MULTILINE)


class _Outline(NamedTuple):
    names: frozenset[str]
    imports: tuple[tuple[int, str], ...]
    """Each with its number of leading dots."""
    parses: bool


def wraps_a_model(path: Path | None) -> bool:
    """Other servers' handlers are classes, or have other functions."""
    return path is not None and not _names_in(path).isdisjoint(("before", "after"))


def is_a_model(path: Path) -> bool:
    return path.name.lower() == FILE and ("predict" in _names_in(path) or not _outline(path).parses)


def own_modules(handler: Path) -> list[Path]:
    """The handler, then the files beside it that it imports, directly or not."""
    found = [handler]
    for file in found:
        for dots, name in _outline(file).imports:
            folder = file.parents[dots - 1] if 0 < dots <= len(file.parents) else handler.parent
            for part in filter(None, name.split(".")):
                places = (folder / f"{part}.py", (folder := folder / part) / "__init__.py")
                found += [
                    one for one in places if one not in found and one.is_relative_to(handler.parent) and one.is_file()
                ]
    return found


def _names_in(handler: Path) -> frozenset[str]:
    names = _outline(handler).names
    return names.union(*(_outline(one).names for one in own_modules(handler))) if "*" in names else names


def _outline(path: Path) -> _Outline:
    with suppress(OSError):
        status = path.stat()
        return _read_outline(path, (status.st_size, status.st_mtime_ns, status.st_ino))
    return _Outline(frozenset(), (), True)


@lru_cache(maxsize=4096)
def _read_outline(path: Path, _stamp_as_key: object) -> _Outline:
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return _Outline(frozenset(name.decode() for name in _DEFINITION.findall(_as_ascii(content))), (), False)
    imports = [(0, one.name) for node in ast.walk(tree) if isinstance(node, ast.Import) for one in node.names]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{one.name}") for one in node.names]
    return _Outline(frozenset(_names_bound(tree)), tuple(imports), True)


def _as_ascii(content: bytes) -> bytes:
    """So that a file in UTF-16 is refused, and not passed over."""
    return content.translate(None, b"\0\xff\xfe")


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
