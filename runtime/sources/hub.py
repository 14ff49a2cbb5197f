"""Downloads `hf://` sources from the Hugging Face hub."""

import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines import choose_engine, companions
from modelpool.runtime.engines.genai.protocol import graph_in
from modelpool.runtime.sources.pretrained import (
    CONFIG,
    DESCRIPTIONS,
    GRAPHS,
    SAFETENSORS,
    deciding_files,
    modules_in,
    needs_whole_export,
    weights_in,
)

logger = logging.getLogger(__name__)

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<org>[^/@]+)/(?P<repo>[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.+)|/)?"
)
_FOR_AN_EXPORT = ("model.safetensors*", "model-*.safetensors", "merges.txt", "*.model")


class _RefusedError(Exception):
    """The model was refused, and nothing is wrong with its download."""


class Download(NamedTuple):
    organisation: str
    repository: str
    path: Path


def download(address: str, prefer_graph: bool = True, before_weights: Callable[[Path], object] = id) -> Download:
    """The hub's own cache, token and offline settings apply.

    `before_weights` gets the folder of config files before any safetensors are fetched, and may raise.
    """
    parts = _ADDRESS.fullmatch(address[len(SCHEME) :])
    if parts is None:
        raise LoadError(f"expected hf://ORG/REPO[@REVISION][/PATH], got {quote(address)}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():  # a bar would break a log's lines
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    repository = _Repository(f"{parts['org']}/{parts['repo']}", parts["kind"], parts["revision"])
    try:
        path = (
            repository.file(PurePosixPath(parts["path"]))
            if parts["path"]
            else repository.model(prefer_graph, before_weights)
        )
    except _RefusedError as error:
        raise LoadError(f"{address}: {error.__cause__}") from None
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise LoadError(f"can't download {address}: {' '.join(str(error).split())}") from error
    return Download(parts["org"], parts["repo"], path)


class _Repository:
    """After the first download it keeps to that commit, since a branch may move."""

    def __init__(self, name: str, kind: str | None, revision: str | None) -> None:
        self._name, self._kind, self._revision = name, kind, revision and unquote(revision)

    def model(self, prefer_graph: bool, before_weights: Callable[[Path], object]) -> Path:
        """Its float graph or, if it has none that holds the whole model, its safetensors."""
        folder, modules = self._fetch_all([*DESCRIPTIONS]), []
        with suppress(LoadError):  # loading it will say why
            modules = [path for _, path in modules_in(folder) if path]
        self._fetch_all([f"{path}/*.json" for path in modules] or [CONFIG])
        if (
            prefer_graph
            and not (needs_whole_export(folder) or graph_in(folder))
            and (weights := weights_in(self._fetch_all([*GRAPHS]), GRAPHS))
        ):
            self._fetch_companions(weights, folder)
        elif not (weights := self._safetensors(folder, modules, before_weights)):
            raise LoadError(
                f"it has no {CONFIG} with model.onnx or model.safetensors; add a model file's path to the address"
            )
        self._check_whole(folder, folder)
        return weights

    def _safetensors(self, folder: Path, modules: list[str], before_weights: Callable[[Path], object]) -> Path | None:
        try:
            if (folder / CONFIG).is_file() and not weights_in(folder, SAFETENSORS):
                before_weights(folder)
        except LoadError as error:
            raise _RefusedError from error
        own = [f"{path}/{name}" for path in modules for name in (*_FOR_AN_EXPORT, "vocab.txt")]
        self._fetch_all([*_FOR_AN_EXPORT, *own])
        # Older modules have only torch's own format, which their library reads with no code from the file.
        if older := [path for path in modules if path[:2] != "0_" and not (folder / path / SAFETENSORS[0]).exists()]:
            self._fetch_all([f"{path}/pytorch_model.bin" for path in older])
        return weights_in(folder, SAFETENSORS)

    def file(self, remote: PurePosixPath) -> Path:
        choose_engine(Path(remote.name), None)
        path = self._fetch(remote)
        root = path.parents[len(remote.parts) - 1]
        self._revision = root.name
        self._fetch_companions(path, root)
        described = remote.parent.parent if remote.parent.name == "onnx" else remote.parent
        try:
            self._fetch_all([str(described / name) for name in DESCRIPTIONS])
        except Exception as error:
            if (root / described / CONFIG).is_file():  # it would get a task, from only some of its files
                raise
            logger.warning("the files that would give %s a task can't be downloaded: %s", self._name, error)
        self._check_whole(root / described, root)
        return path

    def _check_whole(self, folder: Path, root: Path) -> None:
        """Out of the hub's reach, `snapshot_download` checks a cached copy only if the list of files is cached too."""
        from huggingface_hub import errors, try_to_load_from_cache

        if self._is_listed():
            return
        for name in deciding_files(folder):
            remote = PurePosixPath((folder / name).relative_to(root))
            known = try_to_load_from_cache(self._name, str(remote), repo_type=self._kind, revision=self._revision)
            if known is None:  # it is neither cached nor marked as absent
                with suppress(errors.RemoteEntryNotFoundError):
                    self._fetch(remote)

    def _is_listed(self) -> bool:
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return bool(get_cached_repo_tree(self._name, repo_type=self._kind, revision=self._revision))
        except errors.CachedRepoTreeNotFoundError:
            return False

    def _fetch_companions(self, path: Path, root: Path) -> None:
        for file in companions(path):
            self._fetch(PurePosixPath(file.relative_to(root)))

    def _fetch(self, name: PurePosixPath) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._name, str(name), repo_type=self._kind, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:  # which doesn't name the file
            raise LoadError(
                f"{name} is not in the cache, and the hub can't be asked for it; load the model once while online"
            ) from error

    def _fetch_all(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        wanted: dict[str, Any] = {"repo_type": self._kind, "revision": self._revision, "allow_patterns": patterns}
        try:
            found = snapshot_download(self._name, **wanted)
        except errors.LocalEntryNotFoundError:
            if self._is_listed():  # given a commit, it names the missing files only when it is kept to the cache
                snapshot_download(self._name, local_files_only=True, **wanted)
            raise
        self._revision = Path(found).name
        return Path(found)
