"""`modelpool install` and `modelpool pack`."""

import logging
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from modelpool.runtime.core.errors import LoadError, quote
from modelpool.runtime.engines.contract import Environment, LoadOptions
from modelpool.runtime.library.export import check_before_export
from modelpool.runtime.sources.layout import StoredVersion, find_models
from modelpool.runtime.sources.source import resolve
from modelpool.service.cli.flags import given
from modelpool.service.formats.terminal import printable
from modelpool.service.settings import load_options, read_settings

Sources = Annotated[list[str], typer.Argument(metavar="SOURCE", help="As for `serve`.")]
Trust = Annotated[bool | None, typer.Option("--trust-models", help="Allow installs, and models that run code.")]
Folder = Annotated[Path | None, typer.Option(help="As for `serve`.")]


def install(
    sources: Sources, trust_models: Trust = None, cache_dir: Folder = None, environments_dir: Folder = None
) -> None:
    """Install the environments that models need, so that serving them later needs no network."""
    for stored, environment in _install(
        sources, trust_models=trust_models, cache_dir=cache_dir, environments_dir=environments_dir
    )[0]:
        where = f"its own environment, from {environment.origin}" if environment else "the server's environment"
        print(printable(f"{stored.name}, version {stored.number}, runs in {where}"))


def pack(
    sources: Sources,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write. It must be new, or empty.")],
    trust_models: Trust = None,
    cache_dir: Folder = None,
) -> None:
    """Write a build context for an image that holds the models, and starts with no network."""
    from modelpool.service.image.context import write_context

    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise LoadError(f"{out} is already there; name a new folder")
        installed, options = _install(sources, trust_models=trust_models, cache_dir=cache_dir)
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.absolute().parent) as hidden:
            write_context(installed, options, whole := Path(hidden, "context"))
            whole.replace(out.absolute())
    except OSError as error:
        raise LoadError(f"{error.filename or out}: {error.strerror}") from error
    for stored, _ in installed:
        if stored.is_candidate:
            print(
                printable(
                    f"It holds candidate {stored.number} of {stored.name}, with its shadow or canary if it has one."
                )
            )
    print(printable(f"Wrote {out}. Build it with: docker build -t NAME {out}"))


def _install(sources: list[str], **flags: object) -> tuple[list[tuple[StoredVersion, Environment | None]], LoadOptions]:
    from modelpool.runtime.environments.building import environment_for
    from modelpool.runtime.environments.uv import Watcher

    logging.basicConfig(format="%(message)s")
    (logger := logging.getLogger("modelpool")).setLevel(logging.INFO)
    settings = read_settings(**given(flags))
    models = [
        model
        for text in sources
        for model in find_models(resolve(text, settings.cache_dir.expanduser(), check_before_export))
    ]
    for model in (model for model in models if model.warning):
        logger.warning("%s", printable(model.warning or ""))
    names = Counter(model.name for model in models if model.versions)
    if not names or max(names.values()) > 1:
        raise LoadError(f"two models are named {quote(names.most_common(1)[0][0])}" if names else "there is no model")
    installed, options = [], load_options(settings)
    for stored in (stored for model in models for stored in model.versions):
        try:
            if stored.manifest.problem:
                raise LoadError(stored.manifest.problem)
            watcher = Watcher(lambda text: logger.info("%s", printable(text)))
            installed.append((stored, environment_for(stored.manifest, options, watcher)))
        except LoadError as error:
            raise LoadError(f"{quote(stored.name)} version {stored.number}: {error}") from error
    return installed, options
