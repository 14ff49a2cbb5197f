"""Downloads `hf://` sources from the Hugging Face hub."""

import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from modelpool.runtime.engines import choose_engine, companions
from modelpool.runtime.errors import LoadError, quote

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?+(?P<org>[^/@]+)/(?P<repo>[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+)"
)


def download(address: str) -> tuple[str, Path]:
    """The repository's name and the model's local path. The hub's own cache, token and offline settings apply."""
    parts = _ADDRESS.fullmatch(address[len(SCHEME) :])
    if parts is None:
        raise LoadError(f"expected hf://ORG/REPO[@REVISION]/PATH, got {quote(address)}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    def fetch(name: PurePosixPath, revision: str | None) -> Path:
        repository = f"{parts['org']}/{parts['repo']}"
        return Path(hf_hub_download(repository, str(name), repo_type=parts["kind"], revision=revision))

    remote = PurePosixPath(parts["path"])
    try:
        choose_engine(Path(remote.name), None)
        path = fetch(remote, parts["revision"] and unquote(parts["revision"]))
        commit = path.parents[len(remote.parts) - 1].name  # the cache's folder for it, since a branch may move
        for file in companions(path):
            fetch(remote.parent / file.relative_to(path.parent), commit)
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise LoadError(f"can't download {address}: {' '.join(str(error).split())}") from error
    return parts["repo"], path
