"""`load`: a Program from any source that the server takes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast, get_args

from modelpool.runtime.core.errors import LoadError, unknown
from modelpool.runtime.engines.contract import LoadOptions, Verification
from modelpool.runtime.engines.tabular.files import is_table_model
from modelpool.runtime.library.program import Program, open_program
from modelpool.runtime.sources.pretrained import folder_of, needs_export
from modelpool.runtime.system.cache import Cache, users_cache_folder


def load(
    source: str | os.PathLike[str] | bytes,
    *,
    verification: Verification = "minimal",
    threads: int = 1,
    engine: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    max_scratch: int | None = None,
    isolate: bool = False,
    trust: bool = False,
    providers: Sequence[str] = (),
    device: str = "cpu",
    precision: str = "float32",
) -> Program:
    """Load a model from a file, a folder, an `hf://` address, or its bytes. The caller closes the Program.

    `minimal` verification is what the engine needs in order to load safely; `full` also checks the file against its
    format's specification. `threads` is how many threads one run may use. `cache_dir` keeps the optimised model for
    later loads; an export is kept in the user's cache folder without it. `max_scratch` caps, in bytes, the scratch
    memory of all runs in the process together.

    `isolate` runs the model in worker processes even if its engine needs none. `trust` allows formats whose loading can
    run code. `providers`, `device` and `precision` are for the engines that have them, and an error on the others.
    """
    # Clients and workers import this package too, and need none of these.
    from modelpool.runtime.core.settings import ModelSettings, PoolOptions, read_settings
    from modelpool.runtime.sources.layout import one_model
    from modelpool.runtime.tasks.local import TaskModel

    if verification not in get_args(Verification):
        raise LoadError(unknown("verification", verification, get_args(Verification)))
    if threads < 1:
        raise LoadError(f"threads must be 1 or more, got {threads}")
    file = None if isinstance(source, bytes | bytearray | memoryview) else one_model(os.fspath(source))
    content = file.path if file else bytes(cast(bytes, source))
    cache_dir = cache_dir or (users_cache_folder() if needs_export(content) else None)
    cache = None if cache_dir is None else Cache(Path(cache_dir))
    options = LoadOptions(
        verification, threads, cache, max_scratch, isolate, trust, tuple(providers), device, precision
    )
    settings = (
        read_settings(file.settings, PoolOptions()) if file and _has_settings_to_read(file.path) else ModelSettings()
    )
    program = open_program(content, engine, replace(options, column_types=settings.column_types))
    if file is None or program._path is None or folder_of(program._path) is None:
        return program
    try:
        task = program._find_task(settings)
    except BaseException:
        program.close()
        raise
    if task is not None:
        program._wrap(partial(TaskModel, task=task), task.method if file.task_leads else program.method())
    return program


def _has_settings_to_read(path: Path) -> bool:
    """Only a task's settings and a table's column types apply here, since the rest are arguments."""
    return is_table_model(path) or folder_of(path) is not None
