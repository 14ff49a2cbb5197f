"""What one version of a model is, going by its files. Everything that needs to know asks here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal, TypeAlias

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines import companions, is_graph, mlflow
from modelpool.runtime.engines.tabular.files import is_pickle, is_table_model
from modelpool.runtime.sources.handler_code import defines_predict, files_in, files_named_by, names_mentioned_by
from modelpool.runtime.sources.places import (
    CANDIDATES,
    EXAMPLE,
    HANDLER,
    PIPELINE,
    QUANTISABLE,
    QUANTISED,
    REQUIREMENTS,
    SETTINGS,
    WITHDRAWN,
    entries_in,
    fold,
    is_version,
)
from modelpool.runtime.sources.pretrained import CONFIG, descriptions_of, weights_in
from modelpool.runtime.sources.requirements import read_requirements

MAX_FILES = 10_000
Stamp: TypeAlias = tuple[int, ...] | None
"""A file's size, times and inode, or None if it is missing."""


@dataclass(frozen=True)
class Manifest:
    """Two manifests are equal if they name the same files, and none of those has changed."""

    kind: Literal["model", "python", "pipeline"]
    main: Path
    """The model's file, the handler that is the whole model, or the pipeline's file."""
    companions: tuple[Path, ...] = ()
    """The weights that `main` names, whether or not they exist."""
    descriptions: tuple[Path, ...] = ()
    """The files that give it a task or a signature: a tokeniser's, a processor's and MLflow's."""
    modules: tuple[Path, ...] = ()
    """What a saved estimator may import, or all the files of an MLflow `python_function` model."""
    handler: Path | None = None
    handler_files: tuple[Path, ...] = ()
    """The handler, its modules and its data."""
    requirements: Path | None = None
    """Only for a version with code or a table model. A graph runs on the server's engine."""
    quantised: Path | None = None
    """The int8 graph that tuning has kept."""
    example: Path | None = None
    settings: Path | None = field(default=None, compare=False)
    """Not compared, since some settings take effect with no reload."""
    stamps: Mapping[Path, Stamp] = field(default_factory=dict)
    problem: str | None = None
    """Why it can't be served."""
    warning: str | None = field(default=None, compare=False)
    """A file beside it that its owner may take to be in use."""

    @property
    def size(self) -> int:
        """The bytes that count towards the memory budget."""
        files = (self.main, *self.companions, *filter(None, [self.quantised]))
        stamps = (self.stamps.get(path) for path in files if self.kind != "pipeline")
        return sum(stamp[0] for stamp in stamps if stamp)


def read_version(folder: Path, home: Path | None = None) -> Manifest | None:
    """None if the folder holds no model. `home` is the model's folder, if this one is only a version's."""
    own = _by_name(folder)
    shared = own if home is None else _by_name(home)
    handler = own.get(HANDLER) or shared.get(HANDLER)
    if handler and HANDLER not in own and defines_predict(handler):
        handler = None  # that handler is a version by itself
    models = sorted(filter(is_model_file, own.values()), key=precedence)
    named = [path for path in models if fold(path.stem) == "model"]
    graphs = [*filter(is_graph, named)] or [*filter(None, [weights_in(folder)])]
    if graphs:
        choices = graphs
    elif handler and defines_predict(handler):
        choices = [handler]
    elif (described := own.get(fold(mlflow.FILE))) and _is_pyfunc(described, _stamp(described)):
        choices = [described]
    elif PIPELINE in own and not any(fold(path.stem) == "pipeline" for path in models):  # or it is their settings
        choices = [own[PIPELINE]]
    else:
        choices = named[:1] or [*filter(is_graph, models)] or models or [*filter(None, [own.get(HANDLER)])]
    if not choices:
        return None
    main = choices[0] / choices[0].name if choices[0].is_dir() else choices[0]  # as Triton keeps external weights
    handler_files = _files_for_code(handler.parent, HANDLER not in own or not home) if handler else ()
    has_modules = "code" in own or any(name.endswith(".py") and name != HANDLER for name in own)
    runs_its_files = main.name == mlflow.FILE or (has_modules and _may_import(main))
    modules = _files_for_code(folder, not home) if runs_its_files else ()
    example, requirements = (own.get(name) or shared.get(name) for name in (EXAMPLE, REQUIREMENTS))
    manifest = _describe(main, handler, handler_files, modules, requirements, example, shared.get(SETTINGS))
    unused = [path.name for path in (*models, own.get(PIPELINE)) if path and path not in (*choices, *manifest.stamps)]
    if len(choices) > 1:
        names = quote([path.name for path in choices])
        return replace(manifest, problem=f"it has several models, {names}; name just one model{main.suffix.lower()}")
    if home and SETTINGS in own:
        return replace(manifest, warning=f"its own {SETTINGS} is not read; move that up to the model's folder")
    if unused:
        return replace(manifest, warning=f"it runs {main.name}, and not {quote(unused)}; give those their own folders")
    return manifest


def read_lone_file(path: Path, siblings: Mapping[str, Path] | None = None) -> Manifest:
    """A model's file in a folder that it shares. Its settings, example and handler are named for it."""
    beside, stem = _by_name(path.parent) if siblings is None else siblings, fold(path.stem)
    example, handler, requirements = (
        beside.get(f"{stem}.{name}") or (beside.get(name) if stem == "model" else None)
        for name in (EXAMPLE, HANDLER, REQUIREMENTS)
    )
    modules = []
    if _may_import(path):
        packages = (entry for entry in beside.values() if entry.name == "code" or (entry / "__init__.py").exists())
        files = (*beside.values(), *(file for package in packages for file in files_in(package)))
        modules = [file for file in files if file.suffix == ".py" and not file.name.lower().endswith(HANDLER)]
    main = handler if handler and not is_graph(path) and defines_predict(handler) else path
    handler_files = tuple(files_named_by(handler)) if handler else ()
    manifest = _describe(
        main, handler, handler_files, tuple(modules), requirements, example, beside.get(f"{stem}.toml")
    )
    if handler is None and HANDLER in beside:
        return replace(manifest, warning=f"the {HANDLER} beside it is not run; name it {path.stem}.{HANDLER}")
    return manifest


def is_model_file(path: Path) -> bool:
    return is_graph(path) or is_table_model(path)


def precedence(path: Path) -> tuple[bool, bool]:
    """Of two files with one name, a graph is served before a table model, and a pickle comes last."""
    return not is_graph(path), is_pickle(path)


def _describe(
    main: Path,
    handler: Path | None,
    handler_files: tuple[Path, ...],
    modules: tuple[Path, ...],
    requirements: Path | None,
    example: Path | None,
    settings: Path | None,
) -> Manifest:
    manifest = Manifest("model", main, modules=modules, handler=handler, handler_files=handler_files)
    problem = None
    if main == handler:
        manifest = replace(manifest, kind="python")
    elif main.name.lower() == PIPELINE:
        manifest = replace(manifest, kind="pipeline")
        problem = f"a {HANDLER} can't wrap a pipeline; make it a model, and a step" if handler else None
    else:
        described = (path for path in (main.with_name(mlflow.FILE), *descriptions_of(main)) if _stamp(path))
        manifest = replace(manifest, companions=_companions(main), descriptions=tuple(described))
        if main.suffix.lower() in QUANTISABLE and _stamp(quantised := main.with_suffix(QUANTISED)):
            manifest = replace(manifest, quantised=quantised)
    if max(len(handler_files), len(modules)) > MAX_FILES:
        problem = f"its folder has over {MAX_FILES} files; move those that its code doesn't open"
    optional = filter(None, [example, manifest.quantised])
    files = main, *manifest.companions, *manifest.descriptions, *modules, *handler_files, *optional
    if requirements and (handler or main.name == mlflow.FILE or is_table_model(main)):
        manifest, read = replace(manifest, requirements=requirements), read_requirements(requirements)
        files, problem = (*files, *read.files, *read.copies.values()), problem or read.problem
    stamps = {path: _stamp(path) for path in files}
    return replace(manifest, example=example, settings=settings, stamps=stamps, problem=problem)


def _files_for_code(folder: Path, is_a_home: bool) -> tuple[Path, ...]:
    """A model's own folder also holds its settings and its versions, which count only if its handler names them."""

    def is_the_servers(entry: Path) -> bool:
        if not is_version(entry.name):
            return entry.name.lower() in (CANDIDATES, WITHDRAWN, SETTINGS)
        inside = entries_in(entry)
        return any(is_model_file(one) or one.name.lower() in (HANDLER, PIPELINE, CONFIG) for one in inside)

    named = names_mentioned_by(folder / HANDLER)
    left_out = [
        entry for entry in entries_in(folder) if is_a_home and entry.name not in named and is_the_servers(entry)
    ]
    return tuple(islice(files_in(folder, left_out), MAX_FILES + 1))


def _by_name(folder: Path) -> dict[str, Path]:
    return {fold(entry.name): entry for entry in entries_in(folder)}


def _may_import(model: Path) -> bool:
    return is_pickle(model) or model.suffix.lower() == ".skops"


def _stamp(path: Path) -> Stamp:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return None


def _companions(path: Path) -> tuple[Path, ...]:
    with suppress(OSError):  # which may pass, so it is not remembered
        return _read_companions(path, _stamp(path))
    return ()


@lru_cache(maxsize=16384)
def _read_companions(path: Path, _stamp_as_key: Stamp) -> tuple[Path, ...]:
    with suppress(LoadError):  # loading it will say why
        return tuple(companions(path))
    return ()


@lru_cache(maxsize=16384)
def _is_pyfunc(path: Path, _stamp_as_key: Stamp) -> bool:
    with suppress(LoadError, OSError):  # loading the model beside it will say why
        return (described := mlflow.read_mlmodel(path.parent)) is not None and described.flavour == mlflow.PYFUNC
    return False
