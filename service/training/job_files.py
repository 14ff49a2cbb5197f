"""Each job's record, in a hidden folder of its model's, so that it is still listed after a restart."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modelpool.service.formats.schemas import Job

FOLDER, STOPPED = ".jobs", "the server stopped before the job ended"
_MOST_KEPT = 20


@contextmanager
def recording(job: Job, home: Path) -> Iterator[None]:
    """The file is locked while the job runs, which tells that from one whose server was killed."""
    with ExitStack() as stack:
        with suppress(OSError):  # the job will say so itself, if the folder can't be written
            (home / FOLDER).mkdir(exist_ok=True)
            for old in sorted((home / FOLDER).iterdir())[: 1 - _MOST_KEPT]:
                old.unlink()
            path = home / FOLDER / f"{job.started_at:%Y%m%dT%H%M%S.%f}.json"
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
            _write(job, path)
            stack.callback(_write, job, path)
        yield


def earlier_jobs(home: Path) -> Iterator[Job]:
    """Without any that another replica is running."""
    for path in home.glob(f"{FOLDER}/*.json"):
        with suppress(OSError, ValueError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if (job := Job.model_validate_json(file.read())).state == "running":
                job.state, job.error = "failed", STOPPED
            yield job


def _write(job: Job, path: Path) -> None:
    with suppress(OSError):
        path.write_text(job.model_dump_json())
