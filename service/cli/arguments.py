"""Arguments that several commands take."""

from typing import Annotated

import typer

from modelpool.runtime.sources.manifest import Manifest
from modelpool.runtime.sources.pretrained import needs_export
from modelpool.runtime.system.cache import Cache
from modelpool.service.settings import load_options, read_settings

File = Annotated[str, typer.Argument(metavar="FILE", help="A model's file or folder, or hf://...")]
TrustModels = Annotated[
    bool, typer.Option("--trust-models", envvar="MODELPOOL_TRUST_MODELS", help="Load formats that can run code.")
]


def cache_for(manifest: Manifest) -> Cache | None:
    """The server's own, so that one export does for both."""
    return load_options(read_settings()).cache if needs_export(manifest.main) else None
