"""Turns an upload into a version's folder. Nothing in it can reach outside that folder."""

import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from modelpool.runtime.core.errors import InvalidInputError, LoadError, TooLargeError, quote
from modelpool.runtime.engines import companions, mlflow
from modelpool.runtime.engines.tabular.files import PICKLES
from modelpool.runtime.sources.manifest import MAX_FILES, is_model_file
from modelpool.runtime.sources.places import HANDLER, INCOMPLETE

_CODE = (*PICKLES, ".pt2", ".py", ".pyc", ".so")


def unpack(upload: Path, filename: str | None, folder: Path, limit: int) -> None:
    """A tar archive or, if it has a name, one file."""
    if filename is not None:
        upload.rename(_place(folder, PurePosixPath(filename).name))
    else:
        try:
            _extract(upload, folder, limit)
        except (
            tarfile.TarError,
            EOFError,
            zlib.error,
            FileExistsError,
            NotADirectoryError,
            IsADirectoryError,
        ) as error:
            why = getattr(error, "strerror", None) or " ".join(str(error).split())[:100]
            raise InvalidInputError(f"the body must be a tar archive, or one file with ?filename=: {why}") from error
    if len(entries := [*folder.iterdir()]) == 1 and entries[0].is_dir():  # as `tar c FOLDER` makes it
        inner = entries[0].rename(upload.with_name("inner"))
        inner.replace(folder)
    models = [path for path in folder.iterdir() if is_model_file(path)]
    names_its_files = (folder / HANDLER).exists() or (folder / mlflow.FILE).exists()
    if len(models) == 1 and not names_its_files and not _companions(folder, models[0]):
        models[0].rename(folder / f"model{models[0].suffix.lower()}")
    for model in filter(Path.exists, models):
        _companions(folder, model)


def code_in(folder: Path) -> Path | None:
    return next((path for path in folder.rglob("*") if path.suffix.lower() in _CODE), None)


def _companions(folder: Path, model: Path) -> list[Path]:
    try:
        files = companions(model)
    except LoadError:  # the trial run says why
        return []
    if not all(file.resolve().is_relative_to(folder.resolve()) for file in files):
        raise InvalidInputError(f"{model.name} names weights outside its own folder")
    return files


def _extract(upload: Path, folder: Path, limit: int) -> None:
    size = 0
    with tarfile.open(upload) as archive:
        for number, member in enumerate(archive):
            if number >= MAX_FILES or (size := size + member.size) > limit:
                raise TooLargeError(f"it unpacks to over {MAX_FILES} files or {limit} bytes (--max-push)")
            if member.isdir():
                continue
            if not member.isfile() or (content := archive.extractfile(member)) is None:
                raise InvalidInputError(f"{quote(member.name)} is a link or a device; send plain files")
            (path := _place(folder, member.name)).parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                shutil.copyfileobj(content, file)


def _place(folder: Path, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts or not name.isprintable() or INCOMPLETE in path.parts:
        raise InvalidInputError(f"{quote(name)} is not a name inside the version's folder")
    return folder / path
