"""Downloads `hf://` sources from the Hugging Face hub."""

import os
import re
import shutil
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from modelpool.runtime.engines import choose_engine, companions
from modelpool.runtime.errors import LoadError, quote

SCHEME = "hf://"
_ADDRESS = re.compile(r"(?P<org>[^/@]+)/(?P<repo>[^/@]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+)")


def download(address: str) -> tuple[str, Path]:
    """The repository's name and the model's local path. The hub's own cache, token and offline settings apply."""
    parts = _ADDRESS.fullmatch(address[len(SCHEME) :])
    if parts is None:
        raise LoadError(f"expected hf://ORG/REPO[@REVISION]/PATH, got {quote(address)}")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    def fetch(name: PurePosixPath) -> Path:
        revision = parts["revision"] and unquote(parts["revision"])
        return Path(hf_hub_download(f"{parts['org']}/{parts['repo']}", str(name), revision=revision))

    remote = PurePosixPath(parts["path"])
    try:
        choose_engine(Path(remote.name), None)
        path = fetch(remote)
        others = [fetch(remote.parent / file.relative_to(path.parent)) for file in companions(path)]
        return parts["repo"], _as_plain_files(path, others) if others else path
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise LoadError(f"can't download {address}: {' '.join(str(error).split())}") from error


def _as_plain_files(path: Path, others: list[Path]) -> Path:
    """The hub's cache links each file to a blob elsewhere, and engines refuse weights outside the model's folder."""
    folder = path.with_name(f".{path.name}.files")
    for file in (*others, path):
        target = folder / file.relative_to(path.parent)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, partial := target.with_name(f"{target.name}.{os.getpid()}"))
            partial.replace(target)
    return folder / path.name
