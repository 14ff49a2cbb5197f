"""Why a version didn't load, and when it is tried again."""

import errno
import math
import os
import signal
from dataclasses import dataclass

from modelpool.runtime.core.errors import ModelpoolError
from modelpool.runtime.sources.scanner import Snapshot

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60
_PASSING_ERRORS = ("EMFILE", "ENFILE", "ENOMEM", "EAGAIN", "EIO", "ESTALE", "ETIMEDOUT", "ENOSPC")
_CODES = [getattr(errno, name) for name in _PASSING_ERRORS]
# Engines pass on the system's errors only as text. A worker that was killed has met the memory limit.
_PASSING = (
    *map(os.strerror, _CODES),
    *(f"system error number {code}" for code in _CODES),
    *("bad_alloc", "more memory than there is", "can't start new thread", f"({signal.strsignal(signal.SIGKILL)})"),
)


@dataclass(frozen=True)
class Failure:
    snapshot: Snapshot
    reason: str
    pause: float = math.inf
    """Seconds until the next try. A fault in the files waits for them to change."""
    lacks_room: bool = False

    @classmethod
    def of(cls, snapshot: Snapshot, error: BaseException, earlier: "Failure | None") -> "Failure":
        reason = str(error) if isinstance(error, ModelpoolError) else "an internal error; see the server's log"
        if not _is_passing(error):
            return cls(snapshot, reason)
        pause = _FIRST_PAUSE if earlier is None else min(2 * earlier.pause, _LONGEST_PAUSE)
        return cls(snapshot, f"{reason} (it is tried again in {pause:g} seconds)", pause)

    @classmethod
    def for_room(cls, snapshot: Snapshot) -> "Failure":
        reason = f"models in use leave no room for its {snapshot.size} bytes (--memory-budget)"
        return cls(snapshot, reason, _FIRST_PAUSE, lacks_room=True)


def _is_passing(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError) or any(text in str(error) for text in _PASSING) or _is_passing(error.__cause__)
    )
