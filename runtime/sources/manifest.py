"""One version of a model, as it lies on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from modelpool.runtime.sources.source import normal_name


@dataclass(frozen=True)
class ModelFile:
    name: str
    version: int
    path: Path
    home: Path
    """The model's folder, or the file itself if it is a lone one."""
    settings: Path | None
    example: Path | None
    folder: Path | None = None
    """The version's own folder, in the versioned layout."""
    is_exact: bool = True
    """False for a file that is only nearly in its place. It never changes how the others are served."""
    hint: str | None = None
    """Why such a file is not served, if it is not."""
    alias: str | None = None
    """Another name that requests may call it by."""
    task_leads: bool = False
    """Whether its task is the default method. A file that is served as a file keeps `forward`."""
    handler: Path | None = None
    """The file in a handler's place, which may be another server's."""

    @property
    def kind(self) -> Literal["model", "python", "pipeline"]:
        return "python" if self.path == self.handler else "pipeline" if self.path.suffix.lower() == ".toml" else "model"

    @property
    def settings_path(self) -> Path:
        """Whether or not the file exists."""
        return self.settings or (self.path.with_suffix(".toml") if self.home == self.path else self.home / "model.toml")

    @property
    def is_candidate(self) -> bool:
        return self.folder is not None and self.folder.parent != self.home


def fold(name: str) -> str:
    return normal_name(name).casefold()
