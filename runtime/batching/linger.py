"""Whether a free clone should wait a moment for a fuller batch. No clock of its own."""

import math

_SHARE_OF_A_RUN = 0.2
_SHORTEST, _LONGEST = 1e-3, 5e-3  # the loop's timers count in milliseconds
_MOST_SKIPPED = 64
_PATIENCE_FOR_A_FIXED_COST = 4


class Linger:
    """Callers who have just been answered tend to ask again at once, so a clone that has ended a run expects them.

    It expects no more requests than it has answered, so a lone caller never waits.
    """

    def __init__(self, clones: int, cost_is_per_call: bool = False) -> None:
        """If a run costs much the same for any number of rows, a fuller batch is worth a longer wait."""
        self._clones = 1 if cost_is_per_call else clones
        self._patience = _PATIENCE_FOR_A_FIXED_COST if cost_is_per_call else 1
        self._expected = 0
        self._until = 0.0
        self._misses = self._skipped = 0
        self._waited = False

    def after_run(self, answered: int, seconds: float, now: float) -> None:
        self._skipped += 1
        window = self._patience * min(_SHARE_OF_A_RUN * seconds, _LONGEST)
        if window >= _SHORTEST and self._skipped > min(2 ** (self._misses - 2), _MOST_SKIPPED):
            self._expected = answered + self._still_expected(now)
            self._until = now + window

    def on_arrival(self) -> None:
        self._expected = max(0, self._expected - 1)

    def share(self, in_hand: int, now: float) -> int:
        """An even share of the work, or one clone would take it all while the others ran single requests."""
        return math.ceil((in_hand + self._still_expected(now)) / self._clones)

    def wait(self, waiting: int, share: int, now: float) -> float:
        """The seconds for which to hold back, or 0. Waits that fill no batch become ever rarer."""
        if waiting < share and self._still_expected(now):
            self._waited = True
            return self._until - now
        if self._waited:
            self._misses = 0 if now < self._until else min(self._misses + 1, _MOST_SKIPPED)
            self._waited, self._skipped = False, 0
        return 0

    def _still_expected(self, now: float) -> int:
        return self._expected if now < self._until else 0
