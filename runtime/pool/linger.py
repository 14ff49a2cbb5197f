"""Whether a free clone should wait a moment for a fuller batch. No clock of its own."""

import math

_SHARE_OF_A_RUN = 0.15
_SHORTEST, _LONGEST = 1e-3, 5e-3  # the loop's timers count in milliseconds
_MOST_SKIPPED = 64


class Linger:
    """Callers who have just been answered tend to ask again at once, so a clone that has ended a run expects them.

    It expects no more requests than were in hand, so a lone caller never waits.
    """

    def __init__(self) -> None:
        self._in_hand = (0, 0)
        self._until = 0.0
        self._penalty = self._skipped = 0
        self._waited = False

    def after_run(self, in_hand: int, seconds: float, now: float) -> None:
        """`in_hand` counts the requests that are waiting or running, those of this run included."""
        self._in_hand = (self._in_hand[1], in_hand)
        self._skipped += 1
        if self._skipped > self._penalty and (window := _SHARE_OF_A_RUN * seconds) >= _SHORTEST:
            self._until = now + min(window, _LONGEST)

    def share(self, in_hand: int, clones: int, now: float) -> int:
        """An even share of the work, or one clone would take it all while the others ran single requests."""
        return math.ceil((max(in_hand, *self._in_hand) if now < self._until else in_hand) / clones)

    def wait(self, waiting: int, share: int, now: float) -> float:
        """The seconds for which to hold back, or 0. A wait that fills no batch makes the next ones rarer."""
        if waiting < share and now < self._until:
            self._waited = True
            return self._until - now
        if self._waited:
            self._penalty = 0 if now < self._until else min(2 * self._penalty + 1, _MOST_SKIPPED)
            self._waited, self._skipped = False, 0
        return 0
