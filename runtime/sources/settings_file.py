"""Changes one line of a model's settings file, and leaves the user's own lines and comments as they are."""

import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.core.settings import parse_toml, read_toml, respell


def written_in(path: Path) -> dict[str, Any]:
    return read_toml(path) if path.exists() else {}


def with_line(content: bytes, key: str, fields: Mapping[str, Any] | None, version: int | None = None) -> bytes:
    """None removes the key. It goes on one line, since a [table] would swallow the settings added after it.

    With `version`, a line about another version stays: another server may have just written it.
    """
    document = parse_toml(content)
    spelt = next((one for one in document if one.lower() == key), key)
    if version is not None and str(respell(document.unwrap().get(spelt, {})).get("version")) != str(version):
        return content
    if fields is None or not isinstance(document.get(spelt), tomlkit.items.InlineTable):
        document.pop(spelt, None)
    if fields is not None:
        (line := tomlkit.inline_table()).update(fields)
        document[spelt] = line
    return tomlkit.dumps(document).replace("\n", "\r\n" if b"\r\n" in content else "\n").encode()


def set_line(path: Path, key: str, fields: Mapping[str, Any] | None, version: int | None = None) -> None:
    write_whole(path.resolve(), lambda: with_line(_content(path), key, fields, version))


def write_whole(target: Path, content: Callable[[], bytes]) -> None:
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")  # a running server watches the file
    try:
        with partial.open("wb") as file:
            file.write(content())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise LoadError(f"{target.name} can't be written: {error.strerror}") from error
    finally:
        if partial.exists():
            partial.unlink()


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
