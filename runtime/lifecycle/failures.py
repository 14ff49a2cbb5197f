"""Why a version didn't load, and when it is tried again."""

import math
from dataclasses import dataclass

from modelpool.runtime.core.errors import ModelpoolError, is_temporary
from modelpool.runtime.sources.layout import StoredVersion

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60


@dataclass(frozen=True)
class Failure:
    stored: StoredVersion
    reason: str
    pause: float = math.inf
    """Seconds until the next try. A fault in the files waits for them to change."""
    lacks_room: bool = False

    @classmethod
    def of(cls, stored: StoredVersion, error: BaseException, earlier: "Failure | None") -> "Failure":
        reason = str(error) if isinstance(error, ModelpoolError) else "an internal error; see the server's log"
        if not is_temporary(error):
            return cls(stored, reason)
        pause = _FIRST_PAUSE if earlier is None else min(2 * earlier.pause, _LONGEST_PAUSE)
        return cls(stored, f"{reason} (it is tried again in {pause:g} seconds)", pause)

    @classmethod
    def for_room(cls, stored: StoredVersion) -> "Failure":
        reason = f"models in use leave no room for its {stored.size} bytes (--memory-budget)"
        return cls(stored, reason, _FIRST_PAUSE, lacks_room=True)
