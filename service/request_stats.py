"""What became of one model's requests."""

from modelpool.runtime.pool.stats import SECONDS, Histogram


class RequestStats:
    def __init__(self) -> None:
        self.statuses = {200: 0}
        self.seconds = Histogram(SECONDS)

    def record(self, status: int, seconds: float) -> None:
        self.statuses[status] = self.statuses.get(status, 0) + 1
        self.seconds.observe(seconds)
