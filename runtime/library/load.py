"""`load`: a Program from any source that the server takes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelpool.runtime.engines.contract import LoadOptions, Verification
from modelpool.runtime.library.program import Program
from modelpool.runtime.system.cache import ENVIRONMENTS, Cache, EnvironmentCache, users_cache_folder
from modelpool.runtime.system.cgroup import cpu_budget


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    verification: Verification | None = None,
    threads: int | None = None,
    engine: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    max_scratch: int | None = None,
    isolate: bool | None = None,
    trust: bool = False,
    providers: Sequence[str] | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> Program:
    """Load a model from a file, a folder, an `hf://` address, or its bytes. The caller closes the Program.

    The model's settings file applies, as it does in a server, and an argument that is given overrides it.

    `minimal` verification, the default, is what the engine needs in order to load safely; `full` also checks the file
    against its format's specification. `threads` is how many threads one run may use, by default 1. `cache_dir` keeps
    the optimised model for later loads; an export is kept in the user's cache folder without it. `max_scratch` caps,
    in bytes, the scratch memory of all runs in the process together.

    `isolate` runs the model in worker processes even if its engine needs none. `trust` allows formats whose loading can
    run code, and installs. `providers`, `device` and `precision` are for the engines that have them, and an error on
    the others.
    """
    # Clients and workers import this package too, and need none of these.
    from modelpool.runtime.core.settings import PoolOptions, read_settings
    from modelpool.runtime.environments.building import environment_for
    from modelpool.runtime.library.opening import open_program
    from modelpool.runtime.library.tuned import apply_tuning
    from modelpool.runtime.sources.layout import one_version
    from modelpool.runtime.sources.pretrained import needs_export

    arguments: dict[str, object] = {
        "verification": verification,
        "threads": threads,
        "engine": engine,
        "isolate": isolate,
    }
    arguments |= {"providers": providers, "device": device, "precision": precision}
    given = {name: value for name, value in arguments.items() if value is not None}
    if isinstance(source, bytes | bytearray | memoryview):
        manifest, settings = None, read_settings(None, PoolOptions(), given)
    else:
        manifest = one_version(os.fspath(source)).manifest
        settings, _ = apply_tuning(read_settings(manifest.settings, PoolOptions(), given), manifest, cpu_budget())
        cache_dir = cache_dir or (users_cache_folder() if needs_export(manifest.main) else None)
    cache = None if cache_dir is None else Cache(Path(cache_dir))
    options = LoadOptions(threads=settings.threads or 1, cache=cache, max_scratch=max_scratch, trust=trust)
    if manifest:
        environments = EnvironmentCache(cache.folder / ENVIRONMENTS) if cache else None
        options = replace(options, environment=environment_for(manifest, replace(options, environments=environments)))
    program = open_program(manifest or bytes(source), settings, options)  # type: ignore[arg-type]
    try:
        program._add_task(settings)
    except BaseException:
        program.close()
        raise
    return program
