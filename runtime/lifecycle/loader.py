"""Turns a version on disk into a Servable, and frees it again."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from modelpool.runtime.batching.calls import HandlerWorkers
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import warm_up
from modelpool.runtime.core.errors import LoadError, ModelpoolError, quote
from modelpool.runtime.core.servable import Servable, Trial
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.engines.contract import LoadOptions
from modelpool.runtime.library.samples import read_example
from modelpool.runtime.library.tuned import apply_tuning
from modelpool.runtime.lifecycle.succession import check_successor
from modelpool.runtime.pipeline.definition import read_definition
from modelpool.runtime.pipeline.handled import Handled, HandlerAlone, try_out
from modelpool.runtime.pipeline.members import Members, release
from modelpool.runtime.pipeline.pipeline import Pipeline
from modelpool.runtime.pipeline.task import with_task
from modelpool.runtime.sources.handler_code import FILE as HANDLER
from modelpool.runtime.sources.handler_code import wraps_a_model
from modelpool.runtime.sources.in_use import using
from modelpool.runtime.sources.manifest import ModelFile
from modelpool.runtime.sources.scanner import Snapshot

logger = logging.getLogger(__name__)


class Loader:
    """Loads one model at a time, off the event loop, since a load briefly needs a few times the model's memory."""

    members: Members
    """For pipelines. The repository sets it."""

    def __init__(self, scheduler: Scheduler, options: LoadOptions) -> None:
        self._scheduler = scheduler
        self._options = options
        self._thread = ThreadPoolExecutor(1, "modelpool-load")
        self._folders_in_use: dict[Servable, ExitStack] = {}

    async def load(self, snapshot: Snapshot, before: Trial | None, older: Sequence[Snapshot]) -> Servable:
        """`before` is from the version that last served. `older` would serve in this one's place, best first."""
        if snapshot.file.kind == "pipeline":
            servable = await self._load_pipeline(snapshot)
        else:
            opening = partial(self._open, snapshot, before, older)
            servable = await asyncio.get_running_loop().run_in_executor(self._thread, opening)
        try:
            servable.set_limits(snapshot.settings.timeout, snapshot.settings.max_queue)
            if isinstance(servable, Handled | HandlerAlone):
                path = snapshot.file.example if isinstance(servable, HandlerAlone) else None
                await try_out(servable, read_example(path, servable.own_method) if path else None, before)
        except Exception:
            await self.unload(servable)
            raise
        servable.warning = servable.warning or _overlooked(snapshot.file)
        return servable

    async def unload(self, servable: Servable) -> None:
        with self._folders_in_use.pop(servable, ExitStack()):
            await asyncio.to_thread(servable.close)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _load_pipeline(self, snapshot: Snapshot) -> Servable:
        definition = read_definition(snapshot.file.path)
        try:
            leases = await self.members.acquire(snapshot.file.name, definition)
        except ModelpoolError as error:
            raise LoadError(str(error)) from None
        try:
            pipeline = Pipeline(definition, self.members, leases)
            pipeline.set_limits(snapshot.settings.timeout, snapshot.settings.max_queue)
            await pipeline.try_out(leases)
            return pipeline
        finally:
            release(leases)

    def _open(self, snapshot: Snapshot, before: Trial | None, older: Sequence[Snapshot]) -> Servable:
        file = snapshot.file
        # An edit that leaves it empty, or past recognising, must not let the model answer without it.
        was_handled = before is not None and before.handler_sample is not None
        handler = file.handler if file.kind == "python" or was_handled or wraps_a_model(file.handler) else None
        if handler and not self._options.trust:
            raise LoadError(
                f"{handler.name}: it is code that runs on the server, so it needs your consent (--trust-models)"
            )
        with ExitStack() as folder_in_use, ExitStack() as undo:
            if handler and handler.parent == file.folder:
                if handler.parent.is_symlink():  # a release moves the link, and leaves what it points at
                    handler = handler.parent.resolve() / handler.name
                folder_in_use.enter_context(using(handler.parent))
            if handler and file.kind == "python":
                servable: Servable = HandlerAlone(self._start(handler, [], snapshot, undo.callback), snapshot.size)
            else:
                undo.callback((pool := self._warm_up(snapshot)).close)
                self._check_succession(pool, before, older)
                servable = self._with_task(pool, snapshot)
                if handler:
                    methods = servable.likeliest_methods()
                    servable = Handled(servable, self._start(handler, methods, snapshot, undo.callback))
            if not snapshot.is_current():
                raise LoadError(f"{file.path.name}: it changed while it was being loaded")
            undo.pop_all()
            self._folders_in_use[servable] = folder_in_use.pop_all()
        return servable

    def _check_succession(self, pool: Pool, before: Trial | None, older: Sequence[Snapshot]) -> None:
        if before is None and pool.trial.only_nan:  # or a restart would let in a version that was refused
            trials = filter(None, map(self._trial_of, older))
            before = next((trial for trial in trials if trial.only_nan != pool.trial.only_nan), None)
        if before is not None:
            check_successor(pool.program, pool.trial, before)

    def _with_task(self, pool: Pool, snapshot: Snapshot) -> Servable:
        if task := pool.program._find_task(snapshot.settings):
            return with_task(pool, task, self._scheduler, snapshot.file.task_leads)
        if refusal := pool.program._refusal:
            logger.warning("%s takes only tensors, since %s", quote(snapshot.file.name), refusal)
        pool.refusal = refusal
        return pool

    def _start(
        self, handler: Path, methods: list[MethodSpec], snapshot: Snapshot, on_failure: Callable[..., object]
    ) -> HandlerWorkers:
        cpus, settings = self._scheduler.cpus, snapshot.settings
        threads = 1 if methods else min(settings.threads or 1, cpus)
        clones = settings.clones or 1  # each worker has its own copy of the handler's variables
        workers = HandlerWorkers(
            snapshot.file.name, handler, methods, self._scheduler, clones, threads, self._options.cache
        )
        on_failure(workers.close)
        return workers

    def _warm_up(self, snapshot: Snapshot) -> Pool:
        file = snapshot.file
        settings, objection = apply_tuning(snapshot.settings, file.path, self._scheduler.cpus)
        pool = warm_up(file.path, file.example, settings, self._scheduler, self._options)
        if objection:
            logger.warning("%s runs with the exact defaults, since %s", quote(file.name), objection)
        if settings.tuned:
            pool.tuning = f"not used, since {objection}" if objection else "in use"
        return pool

    def _trial_of(self, snapshot: Snapshot) -> Trial | None:
        try:
            pool = self._warm_up(snapshot)
        except ModelpoolError:
            return None
        pool.close()
        return pool.trial


def _overlooked(file: ModelFile) -> str | None:
    """A file that its owner may take to be in use."""
    if file.folder and (file.folder / "model.toml").exists():
        return "the model.toml in its version's folder is not read; move it up to the model's folder"
    if file.handler is None and wraps_a_model(file.path.with_name(HANDLER)):
        return f"the {HANDLER} beside it is not run; name it {file.path.stem}.{HANDLER}"
    return None
