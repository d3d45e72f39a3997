"""Messages in order, sent again after a broken connection until they are answered."""

import random
import time
from collections import deque

from advantaged.client.connection import Connection
from advantaged.client.failures import HUNG_UP_AFTER_TLS
from advantaged.client.link import Ending, Limits, Link
from advantaged.client.waiting import Mailbox, Waits
from advantaged.model import AuthenticationError, UnavailableError

WINDOW_BYTES = 4 << 20
"""Senders wait while more than this is unacknowledged."""

_MESSAGE_OVERHEAD_BYTES = 2048
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 1.0
_MIN_PATIENCE_SECONDS = 10.0
_CONFIRM_SECONDS = 0.2  # Long enough for gRPC to have connected again.
_MAX_WAIT_SECONDS = 3600.0
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


class Delivery:
    """A message is acknowledged when a server has taken it, and settled when its answer is in.

    A new link is sent `opening` and then every unsettled message. Responses from a link that was
    given up are dropped, so each answer is seen once.
    """

    def __init__(self, connection: Connection, method: str, mailbox: Mailbox) -> None:
        connection.require_usable()
        self._connection = connection
        self._method = method
        self._mailbox = mailbox
        self._timeout = connection.settings.timeout
        self.opening: bytes | None = None
        self._link: Link | None = None
        self._unsettled: deque[bytes] = deque()
        self.unacknowledged: deque[int] = deque()
        self._unacknowledged_bytes = 0
        self._repeats = 0  # Coming acknowledgements that an earlier link gave already.
        self._attempts = 0
        self._heard_at = self._advanced_at = 0.0
        self._moved_on = False
        self._why, self._why_since = "no answer", 0.0
        self._needs_limits = False

    def limits(self) -> Waits[Limits]:
        """The server's limits, which takes a round trip on a client's first call."""
        if self._connection.limits is None:
            self._begin()
            self._needs_limits = True
            while self._connection.limits is None:
                yield from self.receive()
            self._needs_limits = False
        return self._connection.limits

    def is_full(self) -> bool:
        return self._unacknowledged_bytes > WINDOW_BYTES

    def is_stale(self) -> bool:
        """Whether the link wants to be drained, so that it can be replaced."""
        return bool(self.unacknowledged and self._link and self._link.is_stale())

    def send(self, message: bytes) -> None:
        if not self.unacknowledged:
            self._begin()
        self._unsettled.append(message)
        self._transmit(message)

    def acknowledge(self) -> None:
        self._unacknowledged_bytes -= self.unacknowledged.popleft()
        if self._repeats:
            self._repeats -= 1
        else:
            self._advanced_at, self._attempts, self._moved_on = self._heard_at, 0, False

    def settle(self, count: int) -> None:
        for _ in range(count):
            self._unsettled.popleft()

    def receive(self) -> Waits[bytes | None]:
        """Wait for one event, and return it if it is a response."""
        event = self._mailbox.poll() or (yield self._seconds_to_wait())
        return self._handle(*event) if event else None

    def poll(self) -> bytes | None:
        """The next response that has arrived."""
        while event := self._mailbox.poll():
            if (response := self._handle(*event)) is not None:
                return response
        self._seconds_to_wait()
        return None

    def close(self) -> None:
        link, self._link = self._link, None
        if link is None:
            return
        if self._unsettled or self.unacknowledged or self._needs_limits:
            link.cancel()
        elif self.opening is None and not link.is_stale():
            self._connection.keep_idle(link)
        else:
            link.finish()

    def _begin(self) -> None:
        """Start the clock, on a link that is fit for use."""
        self._heard_at = self._advanced_at = time.monotonic()
        if self._link and self._link.is_stale():
            self.close()
        if self._link is None and self.opening is None:
            self._link = self._connection.take_idle(self._mailbox)
        if self._link is None:
            self._connect(None)

    def _connect(self, retry_delay: float | None) -> None:
        self._connection.require_usable()
        self._link = Link(self._connection, self._method, self._mailbox, retry_delay)
        new = len(self.unacknowledged) - self._repeats
        self.unacknowledged.clear()
        self._unacknowledged_bytes = 0
        for message in (*filter(None, [self.opening]), *self._unsettled):
            self._transmit(message)
        self._repeats = max(len(self.unacknowledged) - new, 0)

    def _transmit(self, message: bytes) -> None:
        assert self._link is not None
        self._link.send(message)
        self.unacknowledged.append(len(message) + _MESSAGE_OVERHEAD_BYTES)
        self._unacknowledged_bytes += self.unacknowledged[-1]

    def _handle(self, sender: object, content: bytes | Ending | None) -> bytes | None:
        if sender is not self._link or content is None:
            return None
        now = time.monotonic()
        if isinstance(content, bytes):
            self._heard_at = now
            return content
        if content.why != self._why:
            self._why, self._why_since = content.why, content.at
        self._link = None
        if self.unacknowledged or self._needs_limits:
            if content.final:
                raise content.final
            self._require_certificate_accepted(content)
            if not self._attempts:  # The time that the caller was away is not the server's.
                self._advanced_at = min(now, self._advanced_at + now - content.at)
            self._heard_at = self._advanced_at
            self._seconds_to_wait()
            ceiling = min(
                _FIRST_BACKOFF_SECONDS * 2 ** min(self._attempts, 16), _MAX_BACKOFF_SECONDS
            )
            self._attempts += 1
            self._connect(_jitter.uniform(ceiling / 2, ceiling))
        return None

    def _require_certificate_accepted(self, ending: Ending) -> None:
        """One hang-up may be a server that stops. A lasting one on first contact is a refusal."""
        lasting = ending.at - self._why_since > _CONFIRM_SECONDS
        if ending.why == HUNG_UP_AFTER_TLS and lasting and self._connection.limits is None:
            raise AuthenticationError(f"{self._connection.settings.target}: {ending.why}")

    def _seconds_to_wait(self) -> float:
        """How long until something must be done about silence, having done what is due."""
        if not self.unacknowledged and not self._needs_limits:
            return _MAX_WAIT_SECONDS
        silence = time.monotonic() - self._heard_at
        if silence >= self._timeout:
            settings = self._connection.settings
            raise UnavailableError(
                f"{settings.target} gave no answer for {self._timeout:g} s: {self._why}"
            )
        # Pings miss a server whose event loop is stuck. Once, try whether another replica is not.
        patience = max(_MIN_PATIENCE_SECONDS, min(self._timeout, _MAX_WAIT_SECONDS) / 3)
        if silence >= patience and self._link and not self._moved_on:
            self._link.cancel()
            self._connect(0.0)
            self._moved_on = True
        due = self._timeout if self._moved_on or not self._link else min(patience, self._timeout)
        return min(due - silence, _MAX_WAIT_SECONDS)
