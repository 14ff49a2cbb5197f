"""The sources named on the command line."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines import choose_engine, is_graph
from modelpool.runtime.engines.mlflow import FILE as MLMODEL
from modelpool.runtime.engines.mlflow import read_mlmodel
from modelpool.runtime.sources import hub
from modelpool.runtime.sources.places import HANDLER, PIPELINE, normal_name
from modelpool.runtime.sources.pretrained import SAFETENSORS, folder_of
from modelpool.runtime.sources.stores import Store
from modelpool.runtime.system.cache import users_cache_folder

_NAMED = re.compile(r"(?P<name>[^/=]+)=(?P<location>.+)", re.DOTALL)
_BUCKETS = ("s3://", "gs://", "az://")
_NOT_MODELS = ("variables", "assets", "artifacts", "code", "data", "metadata")  # of a SavedModel and of MLflow


@dataclass(frozen=True)
class Source:
    path: Path
    is_folder: bool
    name: str | None = None
    hub_name: str | None = None
    """`ORG/REPO`, which requests may call it too."""
    store: Store = field(default_factory=Store)


def resolve(text: str, cache_folder: Path | None = None, before_weights: Callable[[Path], object] = id) -> Source:
    """Find `FILE`, `FOLDER`, `hf://...` or a bucket, each with an optional `NAME=`, downloading it if need be."""
    name, location = None, text
    if (named := _NAMED.fullmatch(text)) and not Path(text).exists():
        name, location = normal_name(named["name"]), named["location"]
    if location.lower().startswith(hub.SCHEME):
        found = hub.download(location, before_weights=before_weights)
        return Source(found.path, False, name or found.repository, f"{found.organisation}/{found.repository}")
    if location.lower().startswith(_BUCKETS):
        from modelpool.runtime.sources.buckets import Bucket

        bucket = Bucket(location, cache_folder or users_cache_folder())
        return Source(bucket.folder, True, name, store=bucket)
    # Not `resolve()`: a link that is swapped later must be followed anew.
    path = Path(location).expanduser().absolute()
    if not path.exists():
        raise LoadError(f"{quote(location)} doesn't exist; expected a model file, a folder or hf://ORG/REPO")
    if path.name.lower() in (HANDLER, PIPELINE, MLMODEL.lower()):
        path = path.parent
    try:
        if not path.is_dir():
            choose_engine(path, None)
        elif not any(is_graph(entry) or (entry.is_dir() and entry.name not in _NOT_MODELS) for entry in path.glob("*")):
            _refuse_other_formats(path)
    except LoadError as error:
        raise LoadError(f"{location}: {error}") from None
    return Source(path, path.is_dir(), name)


def _refuse_other_formats(folder: Path) -> None:
    if (folder / "saved_model.pb").is_file():
        choose_engine(folder / "saved_model.pb", None)
    read_mlmodel(folder)


def safetensors_folder(text: str, before_weights: Callable[[Path], object]) -> Path:
    """For an export, which passes over any graph that is there."""
    is_on_the_hub = text.lower().startswith(hub.SCHEME)
    folder = (folder_of(hub.download(text, False, before_weights).path) if is_on_the_hub else None) or Path(text)
    if not any(path for pattern in SAFETENSORS for path in folder.expanduser().glob(pattern)):
        raise LoadError(f"{quote(text)} has no model.safetensors; expected a folder as `save_pretrained` writes it")
    return folder.expanduser()
