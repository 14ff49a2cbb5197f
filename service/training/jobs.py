"""Training jobs: one at a time, each in a process of its own that yields to serving."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from modelpool.runtime.core.errors import ConflictError, LoadError, ModelpoolError, NotFoundError, quote
from modelpool.runtime.lifecycle.releasing import Releases
from modelpool.runtime.releases import candidates
from modelpool.runtime.releases.training_records import Progress, TrainingOptions, TrainingRecord
from modelpool.runtime.sources.layout import StoredVersion
from modelpool.runtime.sources.stores import draft
from modelpool.runtime.workers.forking import Launch
from modelpool.runtime.workers.worker import Worker
from modelpool.service.formats.schemas import Job
from modelpool.service.training.job_files import STOPPED, earlier_jobs, recording

logger = logging.getLogger(__name__)

TRAINER = "modelpool.service.training.trainer:Trainer"
_MOST_KEPT = 100


class Jobs:
    """Only the event loop's thread calls it."""

    def __init__(self, releases: Releases, cpus: int, max_data: int, homes: Mapping[Path, str]) -> None:
        """`homes` has each model's folder, with its name."""
        self._releases = releases
        self._cpus, self._max_data = cpus, max_data
        earlier = (job.model_copy(update={"model": name}) for home, name in homes.items() for job in earlier_jobs(home))
        self._jobs = {job.id: job for job in sorted(earlier, key=lambda job: job.started_at)[-_MOST_KEPT:]}
        self._busy = False
        self._running: asyncio.Task[None] | None = None
        self._cancelled = False

    def newest_first(self) -> list[Job]:
        return list(reversed(self._jobs.values()))

    def get(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            raise NotFoundError(f"unknown job {quote(job_id)}; the last {_MOST_KEPT} are kept")
        return self._jobs[job_id]

    async def start(
        self,
        parent: StoredVersion,
        options: TrainingOptions,
        save_data: Callable[[IO[bytes]], Awaitable[None]],
        coding: bytes,
    ) -> Job:
        """Returns once the worker has accepted the model and the data, so that their faults are this request's."""
        candidates.check_trainable(parent)
        if self._busy:
            running = "".join(f" ({job.id})" for job in self._jobs.values() if job.state == "running")
            raise ConflictError(f"another job is running{running}; wait for it, or cancel it")
        try:
            worker, self._busy = Worker(Launch(self._cpus), background=True), True
        except OSError as error:
            raise ConflictError(_cause(error)) from None
        self._cancelled = False
        try:
            with tempfile.NamedTemporaryFile(prefix="modelpool-") as data:
                await save_data(data)
                arguments = (parent.manifest.main, Path(data.name), options, self._cpus, self._max_data, coding)
                await self._call(worker, TRAINER, *arguments)
        except BaseException as error:
            self._busy = False
            worker.close()
            if isinstance(error, LoadError | OSError):
                raise ConflictError(_cause(error)) from None
            raise
        job = Job(
            id=uuid.uuid4().hex,
            model=parent.name,
            parent=str(parent.number),
            started_at=datetime.now(UTC),
            settings=options,
            progress=Progress(phase="features", done=0, total=1),
        )
        self._jobs = dict([*self._jobs.items(), (job.id, job)][-_MOST_KEPT:])
        self._running = asyncio.create_task(self._follow(job, parent, worker))
        return job

    async def cancel(self, job_id: str) -> Job:
        if (job := self.get(job_id)).state == "running":
            await self.stop()
        if job.state != "cancelled":
            raise ConflictError(f"the job has already {job.state}, so there is nothing to cancel")
        return job

    async def stop(self) -> None:
        self._cancelled = True
        if self._running is not None:
            await asyncio.wait([self._running])

    async def close(self) -> None:
        for job in self._jobs.values():
            job.error = STOPPED if job.state == "running" else job.error
        await self.stop()

    async def _follow(self, job: Job, parent: StoredVersion, worker: Worker) -> None:
        with recording(job, parent.home):
            await self._run(job, parent, worker)

    async def _run(self, job: Job, parent: StoredVersion, worker: Worker) -> None:
        try:
            with closing(worker):
                await self._train(job, parent, worker)
            job.state, job.error = "succeeded", None
        except Exception as error:
            expected = isinstance(error, ModelpoolError | OSError)
            job.state = "cancelled" if self._cancelled else "failed"
            if job.state == "failed":
                job.error = _cause(error) if expected else "an internal error; see the server's log"
                logger.error("training %s failed: %s", quote(job.model), error, exc_info=not expected)
        finally:
            self._busy = False

    async def _train(self, job: Job, parent: StoredVersion, worker: Worker) -> None:
        files = await asyncio.to_thread(candidates.own_files, parent)  # now, since the parent may be moved
        while news := await self._call(worker, "advance"):
            job.progress, epochs = news
            job.epochs += epochs
        with draft(parent.home) as folder:
            report = await self._call(worker, "save", folder / f"model{parent.manifest.main.suffix.lower()}")
            record = TrainingRecord(
                parent=job.parent, finished_at=datetime.now(UTC), settings=job.settings, report=report
            )
            await asyncio.to_thread(candidates.complete, folder, record, files)
            version = await self._releases.add(job.model, folder, parent.home)
        job.version, job.report = str(version), report
        logger.info("%s has a new candidate, version %d", quote(job.model), version)

    async def _call(self, worker: Worker, what: str, *arguments: Any) -> Any:
        answer = await asyncio.to_thread(worker.call, what, *arguments, give_up=lambda: self._cancelled)
        if self._cancelled:
            raise ConflictError("the job was cancelled")
        return answer


def _cause(error: Exception) -> str:
    return f"the job can't write its files: {error.strerror}" if isinstance(error, OSError) else str(error)
