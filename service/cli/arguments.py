"""Arguments that several commands take."""

from typing import Annotated

import typer

from modelpool.runtime.errors import LoadError
from modelpool.runtime.repository.layout import ModelFile, named_file
from modelpool.runtime.repository.sources import resolve

File = Annotated[str, typer.Argument(metavar="FILE", help="A model file, or hf://ORG/REPO/PATH.")]
TrustModels = Annotated[
    bool, typer.Option("--trust-models", envvar="MODELPOOL_TRUST_MODELS", help="Load formats that can run code.")
]


def model_file(text: str) -> ModelFile:
    source = resolve(text)
    if source.is_folder:
        raise LoadError(f"{text} is a folder; name a model file in it")
    return named_file(source.path)
