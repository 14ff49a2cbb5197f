"""The sources named on the command line."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from modelpool.runtime.engines import choose_engine
from modelpool.runtime.errors import LoadError, quote
from modelpool.runtime.repository import hub

_NAMED = re.compile(r"(?P<name>[^/=]+)=(?P<location>.+)", re.DOTALL)


@dataclass(frozen=True)
class Source:
    path: Path
    is_folder: bool
    name: str | None = None


def normal_name(name: str) -> str:
    """macOS writes an accented file name in another form than people type it."""
    return unicodedata.normalize("NFC", name)


def resolve(text: str) -> Source:
    """Find `FILE`, `FOLDER` or `hf://...`, each with an optional `NAME=`, downloading it if need be."""
    name, location = None, text
    if (named := _NAMED.fullmatch(text)) and not Path(text).exists():
        name, location = normal_name(named["name"]), named["location"]
    if location.lower().startswith(hub.SCHEME):
        repository_name, path = hub.download(location)
        return Source(path, False, name or repository_name)
    # Not `resolve()`: a link that is swapped later must be followed anew.
    path = Path(location).expanduser().absolute()
    if not path.exists():
        raise LoadError(f"{quote(location)} doesn't exist; expected a model file, a folder or hf://ORG/REPO/PATH")
    if not path.is_dir():
        try:
            choose_engine(path, None)
        except LoadError as error:
            raise LoadError(f"{location}: {error}") from None
    return Source(path, path.is_dir(), name)
