"""When to try again, when to try elsewhere, and when to give up."""

import math
import random

_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_STUCK_SECONDS = 10.0
_jitter = random.SystemRandom()  # This leaves the caller's seeded generator alone.


class Patience:
    """It counts ticks and reads no clock, so a pause of our own process is not the server's."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.tick_seconds = min(max(timeout / 10, 0.01), 0.5)
        self.now = self.opened_at = self._heard_at = self._advanced_at = 0.0
        self._failures = self._moves = 0

    def tick(self) -> None:
        self.now += self.tick_seconds

    def opening(self) -> None:
        self.opened_at = self.now

    def heard(self) -> None:
        """A sign of life, which counts for as long as this stream lasts."""
        # A request that is slow to arrive will have an answer that is as slow to come back, and
        # nothing shows of that until it is whole. So the time that it has taken is granted again.
        self._heard_at = self.now + (self.now - max(self._advanced_at, self.opened_at))

    def advanced(self) -> None:
        """Something was answered for good, or nothing is waiting."""
        self._heard_at = self._advanced_at = self.now
        self._failures = self._moves = 0

    def broke(self) -> float:
        """Note a failed stream, and return the seconds to wait before the next."""
        if not self._failures:  # Streams that keep breaking at the same point are not progress.
            self._advanced_at = min(self._heard_at, self.now)
        self._heard_at = self._advanced_at
        ceiling = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self._failures, 16), _MAX_BACKOFF_SECONDS)
        self._failures += 1
        return _jitter.uniform(ceiling / 2, ceiling)

    def overdue_since(self) -> float | None:
        """If no server has been heard for the timeout, the time at which that span began."""
        since = self.now - self._timeout - self.tick_seconds / 2
        return since if self._heard_at < since else None

    def should_move(self, bulky: bool) -> bool:
        """Whether to leave a silent stream. Pings miss a server that is stuck or behind a proxy.

        Large messages may only be slow to travel, so they get longer, and so does each later try.
        """
        seconds = max(_STUCK_SECONDS, self._timeout / 3 if self._timeout < math.inf else 0)
        silence = self.now - max(self._heard_at, self.opened_at)
        if silence <= seconds * 2 ** (self._moves + bulky):
            return False
        self._moves += 1
        return True
