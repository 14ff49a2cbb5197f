"""Arguments that several commands take."""

from typing import Annotated

import typer

from modelpool.runtime.core.errors import LoadError
from modelpool.runtime.sources.layout import named_file, one_model
from modelpool.runtime.sources.manifest import ModelFile
from modelpool.runtime.sources.pretrained import needs_export, weights_in
from modelpool.runtime.sources.source import resolve
from modelpool.runtime.system.cache import Cache
from modelpool.service.settings import cache_of, read_settings

File = Annotated[str, typer.Argument(metavar="FILE", help="A model file, a text or image model's folder, or hf://...")]
TrustModels = Annotated[
    bool, typer.Option("--trust-models", envvar="MODELPOOL_TRUST_MODELS", help="Load formats that can run code.")
]


def model_file(text: str) -> ModelFile:
    if not (source := resolve(text)).is_folder:
        return named_file(source.path)
    if weights_in(source.path) is None:
        raise LoadError(f"{text} is a folder; name a model file in it")
    return one_model(str(source.path))


def cache_for(file: ModelFile) -> Cache | None:
    """The server's own, so that one export does for both."""
    return cache_of(read_settings()) if needs_export(file.path) else None
