"""Turns a version on disk into one in memory, and frees it again."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from modelpool.runtime.batching.batcher import Batcher
from modelpool.runtime.batching.calls import CallPool
from modelpool.runtime.batching.collator import Collator
from modelpool.runtime.batching.overlap import OverlapPool
from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.batching.scheduler import Scheduler
from modelpool.runtime.batching.warmup import use_idle_cpus, warm_up
from modelpool.runtime.core.errors import ChangedLoadError, LoadError, ModelpoolError, quote
from modelpool.runtime.core.methods import ModelInfo
from modelpool.runtime.core.servable import Limits, Servable
from modelpool.runtime.core.settings import MAX_OVERLAPPING_CALLS, ModelSettings
from modelpool.runtime.engines.contract import Environment, LoadOptions
from modelpool.runtime.environments.building import environment_for
from modelpool.runtime.library.opening import open_handler
from modelpool.runtime.library.samples import read_example
from modelpool.runtime.library.tuned import apply_tuning
from modelpool.runtime.lifecycle.installs import Installs
from modelpool.runtime.lifecycle.loaded import LoadedVersion
from modelpool.runtime.lifecycle.precision import at_lower_precision
from modelpool.runtime.lifecycle.succession import check_successor
from modelpool.runtime.pipeline.definition import read_definition
from modelpool.runtime.pipeline.handled import try_handler, with_handler
from modelpool.runtime.pipeline.members import Members, release
from modelpool.runtime.pipeline.pipeline import Pipeline
from modelpool.runtime.pipeline.stateful import with_state
from modelpool.runtime.pipeline.task import with_task
from modelpool.runtime.sources.layout import StoredVersion

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
LONGEST_TURN = 2
"""Seconds that a load may keep the next one waiting."""
_MOST_LOADS = 8
_LARGEST_COPY = 16 * 2**20


class Loader:
    """Loads take turns, since each briefly needs a few times its model's memory, and measures its model's speed."""

    members: Members
    """For pipelines. The repository sets it."""

    def __init__(self, scheduler: Scheduler, options: LoadOptions) -> None:
        self.scheduler, self.installs = scheduler, Installs(options)
        self._options = options
        self._threads, self._turn = ThreadPoolExecutor(_MOST_LOADS, "modelpool-load"), asyncio.Lock()

    async def load(
        self,
        stored: StoredVersion,
        before: ModelInfo | None,
        older: Sequence[StoredVersion],
        environment: Environment | None,
    ) -> LoadedVersion:
        """`before` is from the version that last served. `older` would serve in this one's place, best first."""
        manifest, limits = stored.manifest, Limits(stored.settings.timeout, stored.settings.max_queue)
        if manifest.problem:
            raise LoadError(manifest.problem)
        if manifest.handler and not self._options.trust:
            raise LoadError(
                f"{manifest.handler.name}: it runs on the server, so it needs your consent (--trust-models)"
            )
        servable: Servable | None = None
        options = replace(self._options, environment=environment)
        # Without a requirements file the environment has only what the model's pickle needs.
        for_the_handler = options if manifest.requirements else self._options
        pools, changed = [], f"{manifest.main.name}: it changed while it was being loaded"
        try:
            if manifest.kind == "pipeline":
                servable = await self._open_pipeline(stored, limits)
            elif manifest.kind == "model":
                pool, servable = await self._in_turn(partial(self._open_model, stored, options, limits, before, older))
                pools.append(pool)
            if manifest.handler:
                info = await self._try_handler(stored, for_the_handler, limits, servable, before)
                pools.append(
                    await self._in_turn(partial(self._open_handler, stored, for_the_handler, limits, servable))
                )
                pools[-1].stats = pools[0].stats  # the worker may run the model itself
                servable = with_handler(servable, pools[-1])
                servable.info = info
            if not await asyncio.to_thread(stored.is_current):
                raise ChangedLoadError(changed)
        except Exception as error:
            if servable:
                await asyncio.to_thread(servable.close)
            if not await asyncio.to_thread(stored.is_current):
                raise ChangedLoadError(changed) from error
            raise
        assert servable is not None
        return LoadedVersion(stored, servable, limits, pools, environment)

    async def unload(self, loaded: LoadedVersion) -> None:
        await asyncio.to_thread(loaded.servable.close)
        if loaded.environment:
            await asyncio.to_thread(self.installs.release, loaded.environment)

    def close(self) -> None:
        self.installs.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _in_turn(self, function: Callable[[], Result]) -> Result:
        async with self._turn:
            work = asyncio.get_running_loop().run_in_executor(self._threads, function)
            await asyncio.wait([work], timeout=LONGEST_TURN)
        return await work

    async def _open_pipeline(self, stored: StoredVersion, limits: Limits) -> Pipeline:
        definition = read_definition(stored.manifest.main)
        try:
            leases = await self.members.acquire(stored.name, definition)
        except ModelpoolError as error:
            raise LoadError(str(error)) from None
        try:
            pipeline = Pipeline(stored.name, definition, limits, self.members, leases)
            await pipeline.try_out(leases)
            return pipeline
        finally:
            release(leases)

    def _open_model(
        self,
        stored: StoredVersion,
        options: LoadOptions,
        limits: Limits,
        before: ModelInfo | None,
        older: Sequence[StoredVersion],
    ) -> tuple[Pool, Servable]:
        with ExitStack() as undo:
            pool, settings = self._warm_up(stored, options)
            undo.callback(pool.close)
            pool.limits = limits
            if before is None and pool.info.only_nan:  # or a restart would let in a version that was refused
                earlier = filter(None, map(self._info_of, older))
                before = next((info for info in earlier if info.only_nan != pool.info.only_nan), None)
            if before is not None:
                check_successor(pool, before)
            task, pool.info = pool.program._find_task(stored.settings, pool.info)
            if refusal := pool.info.task_refusal:
                logger.warning("%s takes only tensors, since %s", quote(stored.name), refusal)
            exact, pool = pool, at_lower_precision(pool, task, stored, settings, self.scheduler, options)
            undo.callback(pool.close)
            for one in {exact, pool} if stored.settings.threads is None else ():
                use_idle_cpus(one, self.scheduler.cpus)
            servable = with_task(pool, task, self.scheduler) if task else pool
            servable = with_state(pool) if pool.info.bare.state else servable
            undo.pop_all()
        return pool, servable

    async def _try_handler(
        self,
        stored: StoredVersion,
        options: LoadOptions,
        limits: Limits,
        model: Servable | None,
        before: ModelInfo | None,
    ) -> ModelInfo:
        """In a worker of its own, so that the trial leaves nothing in the variables of the one that serves."""
        alone = replace(stored, settings=stored.settings.model_copy(update={"clones": 1}))
        handler = await self._in_turn(partial(self._open_handler, alone, options, limits, model))
        try:
            path = stored.manifest.example if model is None else None
            example = read_example(path, handler.info.default) if path else None
            return await try_handler(model, handler, example, before)
        finally:
            await asyncio.to_thread(handler.close)

    def _open_handler(
        self, stored: StoredVersion, options: LoadOptions, limits: Limits, model: Servable | None
    ) -> Pool:
        """It has one worker unless `clones` is set, since each has its own copy of the handler's variables."""
        threads = 1 if model else min(stored.settings.threads or 1, self.scheduler.cpus)
        copy, concurrency = None if options.environment else _file_to_copy(stored, model), stored.settings.concurrency
        options = replace(options, threads=threads, wrapped_file=copy, concurrency=concurrency)
        program = open_handler(stored.manifest, model.info if model else None, options)
        batcher = Batcher(Collator(program.method()), False, "a handler sees one request at a time")
        settings = stored.settings.model_copy(update={"clones": stored.settings.clones or 1})
        if program.has_one_worker and settings.clones != 1:
            logger.warning("%s has one worker in spite of `clones`, since its handler yields", quote(stored.name))
        arguments = program, program._info, settings, self.scheduler, None, batcher
        most_calls = MAX_OVERLAPPING_CALLS if program._handler and program._handler.is_async else concurrency
        pool = OverlapPool(*arguments, most_calls=most_calls) if most_calls > 1 else CallPool(*arguments)
        pool.limits = limits
        return pool

    def _warm_up(self, stored: StoredVersion, options: LoadOptions) -> tuple[Pool, ModelSettings]:
        settings, objection = apply_tuning(stored.settings, stored.manifest, self.scheduler.cpus)
        pool = warm_up(stored.manifest, settings, self.scheduler, options)
        if objection:
            logger.warning("%s runs without its `tuned` line, since %s", quote(stored.name), objection)
        if settings.tuned:
            pool.tuning = f"not used, since {objection}" if objection else "in use"
        return pool, settings

    def _info_of(self, stored: StoredVersion) -> ModelInfo | None:
        with suppress(ModelpoolError):
            options = replace(self._options, environment=environment_for(stored.manifest, self._options))
            with closing(self._warm_up(stored, options)[0]) as pool:
                return pool.info
        return None


def _file_to_copy(stored: StoredVersion, model: Servable | None) -> bytes | None:
    """A second trip to a handler's worker costs more than a microsecond model's run, so the worker gets a copy."""
    manifest, settings = stored.manifest, stored.settings
    if not isinstance(model, Pool) or not model.runs_inline or manifest.size > _LARGEST_COPY or manifest.companions:
        return None
    is_plain = model.program.engine == "onnxruntime" and model.program.precision == "float32" and not settings.providers
    return manifest.main.read_bytes() if is_plain and manifest.main.suffix.lower() == ".onnx" else None
